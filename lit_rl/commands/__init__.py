"""One module for each command of `lit-rl`, with a function `main(args)`."""

from typing import NamedTuple


class Command(NamedTuple):
    module: str
    description: str


COMMANDS = {
    "fit": Command("trainer", "Train an agent, or continue from --ckpt_path."),
    "validate": Command("trainer", "Play the validation episodes with the agent in --ckpt_path."),
    "test": Command("trainer", "Play the test episodes, which have other seeds."),
    "sweep": Command("sweep", "Search a config's settings, with several seeds for each trial."),
    "record": Command("record", "Write episodes of the agent in --ckpt_path to a file, to learn from offline."),
    "import": Command("importing", "Convert an agent of Stable-Baselines3, or an entry of its Zoo's settings."),
    "play": Command("play", "Show or record episodes of the agent in --ckpt_path."),
    "export": Command("export", "Write the policy in --ckpt_path as an ONNX or torch.export file."),
    "plot": Command("plot", "Draw learning curves from run folders."),
    "solve": Command("solve", "Solve instance files with --pretrained weights or your own, and print JSON for each."),
    "tune": Command("tune", "Search an objective's settings within a budget of trials, and print the best as JSON."),
}

FULL_HELP = "--help-all"
FIT_HELP = f"""\
usage: lit-rl fit --model NAME --data.env ID [options]

Train an agent, or continue from --ckpt_path.

  --model NAME                 PPO, A2C, DQN, QRDQN, SAC, TQC, CrossQ, TD3, DDPG, POMO, BC, IQL or module:Class
  --data.env ID                A Gymnasium id, such as CartPole-v1, or your own as module:Class
  --config FILE                A YAML file of any of these options, such as configs/continuous.yaml
  --model.total_timesteps N    Environment steps to train for (100000)
  --model.learning_rate RATE   And so on for each argument that `--model.help NAME` lists
  --data.num_envs N            Environments that run side by side
  --data.env_kwargs YAML       Keywords for the environment, such as '{{gravity: -5}}'
  --data.demonstrations FILE   Recorded steps, for BC, IQL or a replay buffer
  --seed_everything N          The run's seed (0)
  --run_dir FOLDER             Where logs and checkpoints go. If it holds a run, that continues
  --ckpt_path FILE             Continue this checkpoint's run
  --init_from FILE             Start a new run from this checkpoint's weights
  --trainer.accelerator NAME   cpu or gpu, and --trainer.devices N for several
  --print_config               Print all settings as a config, and stop
  {FULL_HELP:29}List every option
"""
