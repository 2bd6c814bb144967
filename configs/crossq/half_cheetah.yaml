# Sized for a CPU. The paper's critics are 2048 wide.
model:
  class_path: CrossQ
  init_args:
    total_timesteps: 50_000
    learning_starts: 2000
    gamma: 0.98
    ent_coef: auto_0.1
data:
  env: HalfCheetah-v5
