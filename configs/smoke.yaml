# Every stage and every system in under a minute. It learns next to nothing: it is for tests.
name: smoke
systems: [frozen, matched, prisme, dense, recurrent, lora, continued]
suite:
  train_items: 600
  calibration_items: 20
  regime_items: 20
  # Streams of its own, so that nothing here is an item of suite v1's test splits.
  train_seed: 101
  dev_seed: 102
  calibration_seed: 103
  test_seed: 109
data: {controller_items: 60, controller_windows: 8, adapter_windows: 100}
backbone: {vocab_size: 500, width: 32, layers: 1, heads: 2, key_value_heads: 1, feed_forward: 64, init_std: 0.1}
editor: {width: 16, heads: 2, head_size: 8, controller_size: 16, code_size: 16, mark_size: 8, training_budgets: [1, 2, 4, 8]}
backbone_training: {steps: 40, batch_size: 16, learning_rate: 0.02, prompt_weight: 0.1, text_length: 32}
adapter_training: {steps: 12, batch_size: 8, curriculum: 0.5, text_length: 32}
controller_training: {steps: 8, batch_size: 16}
evaluation:
  budgets: [1, 4]
  schedules: [uniform, random]
  max_new_tokens: 2
  text_windows: 4
  oracle1_items: 2
  latency_items: 6
