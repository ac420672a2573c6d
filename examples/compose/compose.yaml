# Three hosts for MPI tests. They need an MPI library, but no sshd and no rankrun.
x-node: &node
  image: ${MPI_IMAGE:-mpi-tests}
  command: [sleep, infinity]
  init: true
  shm_size: 1g # Ranks on one host talk through shared memory,
  cap_add: [SYS_PTRACE] # and by reading each other's memory.
  volumes: [".:/project"]
  working_dir: /project

services:
  node1:
    <<: *node
    hostname: node1
    container_name: ${COMPOSE_PROJECT_NAME}-node1
  node2:
    <<: *node
    hostname: node2
    container_name: ${COMPOSE_PROJECT_NAME}-node2
  node3:
    <<: *node
    hostname: node3
    container_name: ${COMPOSE_PROJECT_NAME}-node3

networks:
  default:
    internal: true
