format: 1
name: quick
seeds:
- 1
systems:
- frozen
- prisme
task: null
suite:
  train_items: 300000
  calibration_items: 4000
  regime_items: 2000
  train_seed: 1
  dev_seed: 2
  calibration_seed: 3
  test_seed: 9
  test_templates:
  - 3
  - 4
corpus: null
data:
  families:
  - arith
  - bind
  - fsm
  - excl
  - sched
  tokenizer_items: 20000
  backbone_items: 120000
  adapter_items: 100000
  controller_items: 2000
  calibration_items: 2000
  adapter_windows: 20000
  controller_windows: 200
  scored_per_window: 16
  shares_validation: false
  writes_text: false
  prompts_space_before_digits: false
backbone:
  pretrained: null
  dtype: null
  seed: 0
  vocab_size: 600
  width: 96
  layers: 3
  heads: 4
  key_value_heads: 4
  feed_forward: 192
  context: 256
  init_std: 0.06
editor:
  editor: sparse
  width: 64
  heads: 8
  head_size: 16
  mark_size: 48
  window: null
  taps: 4
  code_size: 64
  spelt_tokens: 0
  label_count: 0
  controller_size: 96
  training_budgets:
  - 1
  - 2
  - 4
  - 4
  - 6
  route_seed: 0
  budget: 4
  router: uniform
  entropy_threshold: 0.5
  norm_threshold: 0.1
  value_lambda: 0.02
  value_kappa: 0.0
  prisme_format: 4
init_from: null
backbone_training:
  steps: 3000
  batch_size: 32
  length_pool: 1
  prompt_weight: 0.15
  curriculum: 0.6
  short_first: 0.0
  text_rows: 0
  text_length: 128
  text_weight: 1.0
  optimiser: muon
  learning_rate: 0.003
  warmup_steps: 100
  decay_share: 0.3
  weight_decay: 0.0
  average_steps: 0
  feature_dropout: 0.0
  sampled_tokens: 0
  drill_steps: 0
  buries: false
  points: false
  check_every: 0
  patience: 2
  least_gain: 0.0
  state_tokens: 0
  glance_in_16_bits: false
  micro_tokens: 1024
  checkpoint_seconds: 60.0
adapter_training:
  steps: 1000
  batch_size: 32
  length_pool: 4
  prompt_weight: 0.0
  curriculum: 0.6
  short_first: 0.0
  text_rows: 0
  text_length: 128
  text_weight: 1.0
  optimiser: muon
  learning_rate: 0.001
  warmup_steps: 100
  decay_share: 0.3
  weight_decay: 0.0
  average_steps: 0
  feature_dropout: 0.0
  sampled_tokens: 0
  drill_steps: 0
  buries: false
  points: false
  check_every: 125
  patience: 4
  least_gain: 0.0
  state_tokens: 0
  glance_in_16_bits: false
  micro_tokens: 8192
  checkpoint_seconds: 60.0
controller_training:
  steps: 600
  batch_size: 64
  length_pool: 1
  prompt_weight: 0.0
  curriculum: 0.0
  short_first: 0.0
  text_rows: 0
  text_length: 128
  text_weight: 1.0
  optimiser: muon
  learning_rate: 0.003
  warmup_steps: 100
  decay_share: 0.3
  weight_decay: 0.1
  average_steps: 0
  feature_dropout: 0.0
  sampled_tokens: 0
  drill_steps: 0
  buries: false
  points: false
  check_every: 0
  patience: 2
  least_gain: 0.0
  state_tokens: 0
  glance_in_16_bits: false
  micro_tokens: 8192
  checkpoint_seconds: 60.0
lora:
  learning_rate: 0.002
  optimiser: adamw
  steps: null
  batch_size: null
lora_tuned:
  rank: 8
  learning_rates:
  - 0.0003
  - 0.001
  - 0.003
  batch_size: 16
  max_epochs: 20
  max_core_hours: null
  patience: 2
  max_seeds: null
  micro_tokens: 1024
evaluation:
  regimes:
  - iid
  - template
  - depth
  - compose
  items: 1000
  budgets:
  - 1
  - 2
  - 4
  - 8
  schedules:
  - uniform
  adaptive:
  - value
  max_new_tokens: 4
  selection_items: 500
  text_windows: 200
  oracle1_items: 0
  oracle2_items: 0
  latency_items: 50
caps:
  stage_a: null
  stages_b_to_d: null
precision: 'no'
trackers: []
states_cap_gb: 20.0
