"""Dense retrieval. Importing this package loads neither FAISS nor the encoder."""

from trainer.retrieval.factory import open_retriever
from trainer.retrieval.retriever import Passage, Retriever, SearchHits, get_shared_gpu_warning

__all__ = ["Passage", "Retriever", "SearchHits", "get_shared_gpu_warning", "open_retriever"]
