"""The `serve-vllm` command, which the trainer also runs for `vllm.servers`."""

import sys
from typing import Annotated, Literal

import typer

from rollscope_core import command_line
from trainer.config import require_train_extra
from trainer.web.addresses import LOOPBACK
from trainer.web.tokens import VLLM_VARIABLE, get_server_token


def serve_vllm(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="The model to serve, which must equal the trainer's model.name."
        ),
    ],
    address: Annotated[
        str,
        typer.Option(
            help="The address to listen on. A non-loopback address requires ROLLSCOPE_VLLM_TOKEN."
        ),
    ] = LOOPBACK,
    port: command_line.ServerPort = 8100,
    dtype: Annotated[
        Literal["float32", "bfloat16"], typer.Option(help="Must equal the trainer's model.dtype.")
    ] = "float32",
    tensor_parallel: Annotated[int, typer.Option(min=1, help="Tensor-parallel size.")] = 1,
    memory_fraction: Annotated[
        float, typer.Option(min=0, max=1, help="vLLM's gpu_memory_utilization.")
    ] = 0.85,
    context_length: Annotated[
        int | None,
        typer.Option(
            min=2, help="vLLM's max_model_len: prompt plus response tokens [default: the model's]."
        ),
    ] = None,
    eager: Annotated[
        bool, typer.Option(help="vLLM's enforce_eager: skip compilation and CUDA graphs.")
    ] = False,
    revision: Annotated[str | None, typer.Option(help="Branch, tag or commit on the hub.")] = None,
    tokenizer: Annotated[
        str | None, typer.Option(help="The tokenizer's name or path [default: the model's].")
    ] = None,
    end_with_stdin: Annotated[bool, typer.Option("--end-with-stdin", hidden=True)] = False,
) -> None:
    """Start a vLLM server for rollout generation. Add its URL to the trainer's vllm.urls."""
    require_train_extra("Serving vLLM")
    token = get_server_token(VLLM_VARIABLE, address, "replace the weights")
    from trainer.inference.vllm.messages import EngineArgs
    from trainer.inference.vllm.server import serve_engine

    engine_args = EngineArgs(
        model, revision, tokenizer, dtype, tensor_parallel, memory_fraction, context_length, eager
    )
    serve_engine(engine_args, address, port, token, end_with_stdin)


if __name__ == "__main__":
    sys.exit(command_line.invoke_command(serve_vllm, "serve-vllm", None))
