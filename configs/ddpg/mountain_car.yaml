model:
  class_path: DDPG
  init_args:
    total_timesteps: 50_000
    learning_rate: {kind: linear, start: 1e-3, end: 1e-4}
    learning_starts: 0
    n_steps: 5
    batch_size: 128
    net_arch: [64, 64]
    normalize_observations: true
    action_noise:  # the goal is found only by pushing one way for a while
      kind: ornstein-uhlenbeck
      sigma: {kind: linear, start: 0.4, end: 0.05}
      theta: 0.05
      dt: 1
data:
  env: MountainCarContinuous-v0
