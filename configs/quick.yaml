# The demo: one seed of PRISME on a 0.3M backbone trained from nothing.
name: quick
data: {backbone_items: 120000, adapter_items: 100000, controller_items: 2000, calibration_items: 2000}
backbone: {vocab_size: 600, width: 96, layers: 3, heads: 4, key_value_heads: 4, feed_forward: 192, init_std: 0.06}
editor: {width: 64, code_size: 64, training_budgets: [1, 2, 4, 4, 6]}
backbone_training: {steps: 3000, batch_size: 32, learning_rate: 0.003, prompt_weight: 0.15, curriculum: 0.6, micro_tokens: 1024}
adapter_training: {steps: 1000, batch_size: 32, length_pool: 4, check_every: 125, patience: 4, curriculum: 0.6}
controller_training: {steps: 600}
evaluation: {items: 1000, selection_items: 500, schedules: [uniform], adaptive: [value], latency_items: 50}
