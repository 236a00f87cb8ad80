format: 1
name: smollm2
seeds:
- 1
systems:
- frozen
- prisme
- lora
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
corpus:
  source: sotu
  subset: null
  revision: null
  column: text
  licence: public domain; collected by the American Presidency Project
  max_tokens: 500000
  tokenizer_characters: 500000000
data:
  families:
  - bind
  - fsm
  tokenizer_items: 20000
  backbone_items: 300000
  adapter_items: 1600
  controller_items: 240
  calibration_items: 160
  adapter_windows: 120
  controller_windows: 8
  scored_per_window: 8
  shares_validation: false
  writes_text: false
backbone:
  pretrained: HuggingFaceTB/SmolLM2-135M
  dtype: null
  seed: 0
  vocab_size: 49152
  width: 576
  layers: 30
  heads: 9
  key_value_heads: 3
  feed_forward: 1536
  context: 256
  init_std: 0.02
editor:
  editor: sparse
  width: 64
  heads: 8
  head_size: 16
  key_window: 4
  context_window: 6
  controller_size: 96
  training_budgets:
  - 4
  - 8
  route_seed: 0
  budget: 4
  router: uniform
  entropy_threshold: 0.5
  norm_threshold: 0.1
  value_lambda: 0.02
  value_kappa: 0.0
  prisme_format: 2
  taps: 4
  ladder_layers: 1
  code_size: 128
  value_actions: 0
init_from: null
backbone_training:
  steps: 1000
  batch_size: 64
  length_pool: 1
  prompt_weight: 0.0
  curriculum: 0.0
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
  check_every: 0
  patience: 2
  micro_tokens: 8192
  checkpoint_seconds: 60.0
adapter_training:
  steps: 600
  batch_size: 24
  length_pool: 1
  prompt_weight: 0.0
  curriculum: 0.0
  text_rows: 1
  text_length: 32
  text_weight: 0.1
  optimiser: muon
  learning_rate: 0.001
  warmup_steps: 100
  decay_share: 0.3
  weight_decay: 0.0
  average_steps: 0
  feature_dropout: 0.0
  sampled_tokens: 0
  check_every: 0
  patience: 2
  micro_tokens: 8192
  checkpoint_seconds: 60.0
controller_training:
  steps: 400
  batch_size: 64
  length_pool: 1
  prompt_weight: 0.0
  curriculum: 0.0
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
  check_every: 0
  patience: 2
  micro_tokens: 8192
  checkpoint_seconds: 60.0
lora:
  learning_rate: 0.003
  optimiser: adamw
  steps: 200
  batch_size: 8
lora_tuned:
  rank: 8
  learning_rates:
  - 0.0003
  - 0.001
  - 0.003
  batch_size: 16
  max_epochs: 20
  patience: 2
evaluation:
  regimes:
  - iid
  - template
  - depth
  items: 192
  budgets:
  - 1
  - 2
  - 4
  - 8
  schedules:
  - uniform
  adaptive:
  - value
  max_new_tokens: 3
  selection_items: 0
  text_windows: 40
  oracle1_items: 0
  oracle2_items: 0
  latency_items: 0
caps:
  stage_a: null
  stages_b_to_d: null
precision: 'no'
trackers: []
states_cap_gb: 20.0
