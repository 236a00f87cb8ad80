# The replication's suite and backbone, with the present editor and the replication's recipe.
# It scores development splits only.
name: development
seeds: [1, 2, 3]
systems: [frozen, prisme]
suite:
  train_items: 18000
  calibration_items: 1200
  regime_items: 600
  train_seed: 1351
  dev_seed: 1352
  calibration_seed: 1353
  test_seed: 1359
  test_templates: [5, 6]
backbone:
  pretrained: HuggingFaceTB/SmolLM2-135M
  dtype: float32
  # Its shape, which only --dry-run reads.
  vocab_size: 49152
  width: 576
  layers: 30
  heads: 9
  key_value_heads: 3
  feed_forward: 1536
data:
  adapter_items: 16000
  controller_items: 1000
  calibration_items: 1200
  writes_text: true
  prompts_space_before_digits: true
editor: {training_budgets: [3, 4, 5, 6]}
adapter_training:
  steps: 1500
  batch_size: 32
  length_pool: 4
  learning_rate: 0.001
  check_every: 125
  patience: 100  # no early stop
  micro_tokens: 2048
  average_steps: 375
  feature_dropout: 0.3
  sampled_tokens: 1536
evaluation:
  items: 600
  selection_items: 0
  schedules: [uniform]
  adaptive: [value]
  max_new_tokens: 3
