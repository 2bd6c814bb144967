# It needs `pip install minigrid`.
model:
  class_path: PPO
  init_args:
    total_timesteps: 100_000
    n_steps: 128
    learning_rate: {kind: linear, start: 1e-3}
    ent_coef: 0.01
data:
  env: minigrid:MiniGrid-DoorKey-5x5-v0
  wrappers:
    - FilterObservation: {filter_keys: [image]}
