"""A real but tiny encoder, a corpus for it, and servers on loopback."""

import random
import threading
from contextlib import contextmanager

import uvicorn

from rollscope_core import command_line
from trainer.config.rollout_settings import RetrievalSettings
from trainer.retrieval import Passage, open_retriever
from trainer.web.server import LOOPBACK, reserve_port
from workbench.cli import index_command

WORDS = [f"w{n}" for n in range(400)]
PASSAGES = [
    Passage(f"p{n}", f"T{n}", " ".join(random.Random(n).sample(WORDS, 6 + n % 7)))
    for n in range(300)
]


def save_encoder(path, seed=0):
    """Save an encoder that approximates a bag of words, so a passage's text retrieves it."""
    import torch
    import transformers

    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "query", "passage", ":", *WORDS]
    transformers.BertTokenizer(vocab={t: i for i, t in enumerate(tokens)}).save_pretrained(path)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    torch.manual_seed(seed)
    model = transformers.BertModel(
        transformers.BertConfig(vocab_size=len(tokens), num_hidden_layers=1, **sizes)
    )
    with torch.no_grad():
        model.embeddings.word_embeddings.weight[8:] *= 20
        model.embeddings.word_embeddings.weight[1:8] = 0
        model.embeddings.token_type_embeddings.weight.zero_()
    model.save_pretrained(path)
    return path


def run_index_command(corpus, out, **options):
    options = {"batch_size": 4, "out": out} | options
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items() if value]
    return command_line.invoke_command(index_command.main, "index", [str(corpus), *flags])


def open_test_retriever(default_corpus=None, **settings):
    paths = {key: str(settings[key]) for key in ("index", "corpus") if key in settings}
    return open_retriever(RetrievalSettings(**settings | paths), default_corpus)


def get_passage_ids(hits):
    return [[passage.id for passage in query_hits.passages] for query_hits in hits]


@contextmanager
def serve_in_thread(app):
    listener = reserve_port(LOOPBACK, 0)
    listener.listen(256)
    config = uvicorn.Config(app, log_level="critical", ws="none", timeout_graceful_shutdown=0)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()
    try:
        yield f"http://{LOOPBACK}:{listener.getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join()
