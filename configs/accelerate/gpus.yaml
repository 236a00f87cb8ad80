# Every GPU of one or more machines. Give --num_machines, --num_processes (in all), --machine_rank
# and --main_process_ip on the command line.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"  # the study's `precision` setting decides
num_machines: 1
num_processes: 8
machine_rank: 0
rdzv_backend: static
same_network: true
use_cpu: false
