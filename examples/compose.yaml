# Two MPI hosts with different images. They need the same MPI library, but no sshd and no rankrun.
# For hosts of one image, `rankrun --virtual-hosts N --image IMAGE` needs no such file.
x-host: &host
  command: [sleep, infinity]
  init: true
  shm_size: 1g # Ranks on one host talk through shared memory,
  cap_add: [SYS_PTRACE] # and by reading each other's memory.
  volumes: [".:/project"]
  working_dir: /project

services:
  ocean:
    <<: *host
    image: ${OCEAN_IMAGE}
    hostname: ocean
    container_name: ${COMPOSE_PROJECT_NAME}-ocean
  atmosphere:
    <<: *host
    image: ${ATMOSPHERE_IMAGE}
    hostname: atmosphere
    container_name: ${COMPOSE_PROJECT_NAME}-atmosphere

networks:
  default:
    internal: true
