# The pilot of the pre-registration. It has not been run.
# Each setting is marked as the protocol's, or as ours where the protocol is silent.
name: pilot-103m
seeds: [1, 2, 3, 4, 5]  # protocol: three to five
systems:
  - frozen  # protocol
  - matched  # protocol
  - prisme  # protocol
  - dense  # protocol
  - recurrent  # protocol
  - lora  # ours
  - continued  # ours
precision: bf16  # protocol
trackers: []  # ours; for example [tensorboard]
caps:
  stage_a: 16  # protocol: 2 nodes x 8 h
  stages_b_to_d: 36  # protocol: 6 nodes x 6 h
corpus:
  source: HuggingFaceFW/fineweb-edu  # protocol
  subset: sample-10BT  # protocol
  licence: ODC-By 1.0  # protocol
  max_tokens: 295800000  # protocol: 290.0M + 2.91M + 2.88M
backbone:
  vocab_size: 32768  # protocol
  width: 768  # ours, inferred from the protocol's parameter counts
  layers: 12  # ours, inferred
  heads: 12  # ours, inferred
  key_value_heads: 4  # ours, inferred
  feed_forward: 2048  # ours, inferred
  context: 2048  # ours
editor:
  training_budgets: [1, 2, 4, 8]  # protocol
  width: 248  # ours; with the next, it gives the protocol's parameter count
  controller_size: 64  # ours
backbone_training:
  steps: 2700  # protocol: about 200M tokens
  text_rows: 64  # ours
  text_length: 1024  # ours
  batch_size: 256  # ours
  prompt_weight: 0.15  # ours
  curriculum: 0.6  # ours
  learning_rate: 0.002  # ours
  weight_decay: 0.1  # ours
  micro_tokens: 16384  # ours
  checkpoint_seconds: 300  # ours
adapter_training:
  learning_rate: 0.001  # protocol
  steps: 10000  # ours
  batch_size: 256  # ours
  curriculum: 0.7  # ours
  text_rows: 8  # ours
  text_length: 256  # ours
  text_weight: 0.2  # ours
  micro_tokens: 32768  # ours
  checkpoint_seconds: 300  # ours
controller_training:
  steps: 4000  # ours
  batch_size: 256  # ours
data:
  tokenizer_items: 0  # protocol: the tokenizer sees the corpus's train part only
  controller_items: 24000  # ours
  scored_per_window: 64  # ours
states_cap_gb: 30  # ours
evaluation:
  text_windows: 4000  # ours
  oracle1_items: 2000  # ours
  oracle2_items: 100  # ours
  latency_items: 300  # ours
