# A sequence must reach from the cue to the question.
model:
  class_path: DQN
  init_args:
    total_timesteps: 200_000
    recurrent: gru
    recurrent_size: 32
    sequence_length: 52
    burn_in: 0
    batch_size: 832
    n_steps: 1
    gamma: 0.9
    learning_rate: 3e-3
    train_freq: 4
    net_arch: [32]
data:
  env: lit_rl_envs.control.recall:Recall
  num_envs: 16
