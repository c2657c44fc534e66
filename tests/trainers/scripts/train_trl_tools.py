"""A user's TRL script with tools: MODEL OUTPUT [environment=true] [key=JSON ...]."""

import json
import sys

import arithmetic_agent as agent
import datasets
import trl

model_path, output = sys.argv[1:3]
settings = {key: json.loads(text) for key, text in (word.split("=", 1) for word in sys.argv[3:])}
tools = {"tools": [agent.add, agent.multiply]}
if settings.pop("environment", False):
    tools = {"environment_factory": agent.Calculator}
defaults = {
    "per_device_train_batch_size": 32,
    "num_generations": 4,
    "max_completion_length": 128,
    "max_tool_calling_iterations": 2,
    "learning_rate": 1e-4,
    "max_steps": 4,
    "logging_steps": 1,
    "bf16": False,
    "use_cpu": True,
    "gradient_checkpointing": False,
    "report_to": "none",
}
config = trl.GRPOConfig(output_dir=output, **defaults | settings)
rows = datasets.Dataset.from_list(agent.build_rows())
trainer = trl.GRPOTrainer(model_path, agent.accuracy, config, rows, **tools)
trainer.train()
