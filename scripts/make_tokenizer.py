"""Trains the tests' stand-ins for PaliGemma's and FAST's tokenizers: python scripts/make_tokenizer.py

It needs LeRobot 0.6.1. A new tokenizer changes the token ids, so remake every recording afterwards.
"""

from pathlib import Path

import sentencepiece
from lerobot.policies.molmoact2.molmoact2_hf_model.action_tokenizer import UniversalActionProcessor
from recordings import FAST_PARTS, FAST_VOCABULARY, TOKENIZER, VOCABULARY, draw_chunk
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from transformers import GemmaTokenizer
from transformers.tokenization_utils_base import generate_merges

ACTION_TOKENS = 120
CORPUS = [
    "Task: put the red cup on the plate, State: 0 12 -1 255 34 67 89;",
    "Action: pick up the black bowl and place it in the top drawer",
    "Transfer cube, fold the towel, uncap the pen, open the tupperware and put the food on the plate",
    "stack_the_blocks then wait  for the left arm",
]


def train() -> None:
    TOKENIZER.mkdir(parents=True, exist_ok=True)
    with (TOKENIZER / "tokenizer.model").open("wb") as file:
        # As Gemma's: BPE over untouched text, single digits, a newline token, and bytes for the rest.
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(CORPUS),
            model_writer=file,
            model_type="bpe",
            vocab_size=VOCABULARY,
            character_coverage=1,
            normalization_rule_name="identity",
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            split_digits=True,
            byte_fallback=True,
            user_defined_symbols=["<mask>", "\n"],
            **{f"{name}_id": index for index, name in enumerate(("pad", "eos", "bos", "unk"))},
            **{f"{name}_piece": f"<{name}>" for name in ("pad", "eos", "bos", "unk")},
            minloglevel=2,
        )
    convert(TOKENIZER)


def convert(folder: Path) -> None:
    model = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    ids = {model.id_to_piece(index): index for index in range(model.vocab_size())}
    merges = generate_merges(ids, {piece: model.get_score(index) for piece, index in ids.items()})
    GemmaTokenizer(ids, merges, add_bos_token=True).save_pretrained(folder)


def extend_for_fast() -> None:
    """With a token for the end of a chunk, and room for FAST's tokens."""
    model = ModelProto.FromString((TOKENIZER / "tokenizer.model").read_bytes())
    folder = FAST_PARTS / "tokenizer"
    for piece in ["|", *(f"<{index}>" for index in range(VOCABULARY + 1, FAST_VOCABULARY))]:
        model.pieces.add(piece=piece, type=ModelProto.SentencePiece.USER_DEFINED)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.model").write_bytes(model.SerializeToString())
    convert(folder)
    chunks = [draw_chunk(str(index), 10, 8) for index in range(200)]
    fast = UniversalActionProcessor.fit(chunks, vocab_size=ACTION_TOKENS)
    fast.save_pretrained(FAST_PARTS / "action_tokenizer")


if __name__ == "__main__":
    train()
    extend_for_fast()
