# The replication on a pretrained backbone. protocol-replication/ has frozen these settings.
# It needs the `sotu` extra.
name: replication
seeds: [1, 2, 3, 4, 5]
systems: [frozen, prisme, dense, recurrent, lora-tuned]
suite:
  train_items: 18000
  calibration_items: 1200
  regime_items: 600
  train_seed: 1351
  dev_seed: 1352
  calibration_seed: 1353
  test_seed: 1359
  test_templates: [5, 6]
corpus:
  source: sotu
  licence: public domain; collected by the American Presidency Project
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
  controller_items: 2000
  calibration_items: 1200
  writes_text: true
  prompts_space_before_digits: true
editor: {prisme_format: 2, training_budgets: [1, 2, 4, 8]}
adapter_training:
  steps: 7000
  batch_size: 32
  length_pool: 4
  learning_rate: 0.001
  decay_share: 0.1
  average_steps: 250
  curriculum: 0.6
  feature_dropout: 0.3
  sampled_tokens: 1536
  text_length: 64
controller_training: {steps: 1000}
lora_tuned: {max_seeds: 1, max_epochs: 4}
evaluation:
  items: 600
  selection_items: 600
  max_new_tokens: 3
  text_windows: 48
  oracle1_items: 200
  oracle2_items: 40
  latency_items: 60
