"""One module for each command of `lit-rl`, with a function `main(args)`."""

from typing import NamedTuple


class Command(NamedTuple):
    module: str
    description: str


COMMANDS = {
    "fit": Command("trainer", "Train an agent, or continue from --ckpt_path."),
    "validate": Command("trainer", "Play the validation episodes with the agent in --ckpt_path."),
    "test": Command("trainer", "Play the test episodes, which have other seeds."),
    "play": Command("play", "Show or record episodes of the agent in --ckpt_path."),
    "export": Command("export", "Write the policy in --ckpt_path as an ONNX or torch.export file."),
    "plot": Command("plot", "Draw learning curves from run folders."),
    "solve": Command("solve", "Solve instance files with --pretrained weights or your own, and print JSON for each."),
    "tune": Command("tune", "Search an objective's settings within a budget of trials, and print the best as JSON."),
}
