# CPU processes over gloo. MULTI_GPU is no mistake: it is the type for which Accelerate starts
# connected ranks. MULTI_CPU silently runs a single one, unless MPI launched it.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"
num_machines: 1
num_processes: 2
machine_rank: 0
main_process_ip: 127.0.0.1
rdzv_backend: static
same_network: true
use_cpu: false
