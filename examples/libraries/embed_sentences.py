"""Embeds sentences of several lengths with sentence-transformers and a tiny random BERT."""

import tempfile

import torch
import transformers
from sentence_transformers import SentenceTransformer

SENTENCES = [
    "a cat",
    "a cat sat",
    "the dog sat on a cat",
    "the dog",
    "a dog sat on the mat",
    "a mat",
]


def save_tiny_model(folder: str) -> None:
    torch.manual_seed(0)
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] a the cat dog mat sat on".split()
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(words), num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained(folder)


def main(compiled: bool = True) -> torch.Tensor:
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(folder)
        model = SentenceTransformer(folder)

    if compiled:
        model.compile(backend="crossfuse", dynamic=True)  # One graph serves every length.

    return model.encode(SENTENCES, batch_size=2, convert_to_tensor=True)


if __name__ == "__main__":
    print("similarity of the first two:", torch.cosine_similarity(*main()[:2], dim=0))
