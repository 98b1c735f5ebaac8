import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from instep.probe.torch.controls import collation

SENTENCES = [torch.arange(1, length) * length for length in (9, 5, 12, 7)]


@pytest.mark.parametrize("side", ["right", "left"])
def test_batches_that_were_padded_apart_keep_their_own_masks(side):
    def collate(sentences):
        masked = [sentence.masked_fill(torch.rand(len(sentence)) < 0.2, -1) for sentence in sentences]
        return {"tokens": pad_sequence(masked, batch_first=True, padding_side=side), "names": ["a"] * len(sentences)}

    torch.manual_seed(0)
    parts, whole = collation.seeded(collate, SENTENCES, [1, 2, 3, 4], (2, 2)), collate(SENTENCES)
    expected = [row[row != 0].tolist() for part in parts for row in part["tokens"]]
    assert [row[row != 0].tolist() for row in whole["tokens"]] != expected
    assert collation.concatenated(parts) is None
    collation.paste(parts, whole)
    assert [row[row != 0].tolist() for row in whole["tokens"]] == expected


def test_parts_that_are_no_rows_of_the_batch_leave_it_alone():
    whole = torch.zeros(4, 3)
    collation.paste([torch.ones(2, 5), torch.ones(2, 3)], whole)
    assert not whole.any()
