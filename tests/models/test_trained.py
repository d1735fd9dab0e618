"""The one family whose trained weights are small enough for CI."""

import pytest
from exports import reference, torch, transformers
from measure import assert_right, feed_in_pieces


def test_smollm2_says_what_transformers_says(add):
    from huggingface_hub import snapshot_download

    try:
        wanted = ["*.json", "model.safetensors"]
        folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=wanted)
    except OSError as cause:
        pytest.skip(f"needs to download the model: {cause}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    original = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    theirs = original.generate(torch.tensor([prompt]), max_new_tokens=40, do_sample=False)[
        0
    ].tolist()

    model = add(folder)
    with model.sequence() as sequence:
        sequence.feed(prompt)
        ours = list(sequence.generate(max_tokens=40))
    assert prompt + ours == theirs and ours[-1] == tokenizer.eos_token_id
    assert "Paris" in tokenizer.decode(ours)
    assert_right(
        feed_in_pieces(model, theirs, [len(prompt), 1, 1, 40]), *reference(original, theirs)
    )
