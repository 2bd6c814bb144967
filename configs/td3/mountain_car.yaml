model:
  class_path: TD3
  init_args:
    total_timesteps: 30_000
    # A slow actor and LayerNorm keep the tanh from sticking at one bound before the goal's value has spread.
    learning_rate: 1e-4
    critic_learning_rate: 1e-3
    layer_norm: true
    learning_starts: 0
    n_steps: 5
    batch_size: 128
    net_arch: [64, 64]
    normalize_observations: true
    action_noise:  # the goal is found only by pushing one way for a while
      kind: ornstein-uhlenbeck
      sigma: {kind: linear, start: 0.4, end: 0.1}
      theta: 0.05
      dt: 1
data:
  env: MountainCarContinuous-v0
