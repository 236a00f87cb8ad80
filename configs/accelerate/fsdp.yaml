# NOT RUN on GPUs; tested on CPU ranks.
# For stages B-D on a pretrained backbone too large for one device: its layers are
# sharded, the editor is replicated, and states are recomputed rather than stored.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: "no"
num_machines: 1
num_processes: 8
machine_rank: 0
rdzv_backend: static
same_network: true
use_cpu: false
fsdp_config:
  fsdp_version: 2
  fsdp_cpu_ram_efficient_loading: false
  fsdp_reshard_after_forward: true
