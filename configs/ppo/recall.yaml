# A sequence must reach from the cue to the question.
model:
  class_path: PPO
  init_args:
    total_timesteps: 500_000
    recurrent: gru
    recurrent_size: 32
    n_steps: 52
    sequence_length: 52
    batch_size: 832
    n_epochs: 4
    learning_rate: 3e-3
    ent_coef: 0.01
    net_arch: [32]
data:
  env: lit_rl_envs.control.recall:Recall
  num_envs: 64
