"""Trains the tests' stand-in for PaliGemma's tokenizer, in both formats: python scripts/make_tokenizer.py

It needs transformers 5. A new tokenizer changes the token ids, so remake every recording afterwards.
"""

import sentencepiece
from recordings import TOKENIZER, VOCABULARY
from transformers import GemmaTokenizer
from transformers.tokenization_utils_base import generate_merges

CORPUS = [
    "Task: put the red cup on the plate, State: 0 12 -1 255 34 67 89;",
    "Action: pick up the black bowl and place it in the top drawer",
    "Transfer cube, fold the towel, uncap the pen, open the tupperware and put the food on the plate",
    "stack_the_blocks then wait  for the left arm",
]


def main() -> None:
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
    model = sentencepiece.SentencePieceProcessor(model_file=str(TOKENIZER / "tokenizer.model"))
    ids = {model.id_to_piece(index): index for index in range(VOCABULARY)}
    merges = generate_merges(ids, {piece: model.get_score(index) for piece, index in ids.items()})
    GemmaTokenizer(ids, merges, add_bos_token=True).save_pretrained(TOKENIZER)


if __name__ == "__main__":
    main()
