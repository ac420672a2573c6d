! Does as placement.c does, through mpif.h.
program placement
  implicit none
  include 'mpif.h'
  character(len=MPI_MAX_PROCESSOR_NAME) :: host
  integer :: rank, size, node, local_rank, local_size, length, error
  integer(kind=MPI_ADDRESS_KIND) :: appnum
  logical :: found

  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call MPI_Comm_size(MPI_COMM_WORLD, size, error)
  call MPI_Get_processor_name(host, length, error)
  call MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_APPNUM, appnum, found, error)
  call MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, node, error)
  call MPI_Comm_rank(node, local_rank, error)
  call MPI_Comm_size(node, local_size, error)
  call MPI_Comm_free(node, error)

  print '(I0,1X,I0,1X,A,3(1X,I0))', rank, size, host(1:length), local_rank, local_size, appnum
  call MPI_Finalize(error)
end program placement
