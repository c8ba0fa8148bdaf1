from math import comb

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

from actline import UsageError
from actline.models.config import TrxConfig
from actline.models.cross_transformer import CrossTransformer
from actline.tasks.matcher.config import MatcherConfig
from actline.tasks.matcher.data import EpisodeSampler
from actline.tasks.matcher.network import build_matcher_network
from oracle import load_oracle


def to_tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def build_model(**config):
    torch.manual_seed(0)
    return CrossTransformer(8, 12, TrxConfig(width=6, **config)).double().eval()


@pytest.fixture
def episode():
    torch.manual_seed(1)
    labels = torch.tensor([2, 0, 1, 0, 2, 2])
    return torch.randn(6, 8, 12).double(), labels, torch.randn(4, 8, 12).double()


@pytest.mark.parametrize("case", load_oracle("trx")["cases"], ids=lambda case: case["name"])
def test_logits_and_loss_match_reference(case):
    def compute_logits(sizes):
        config = TrxConfig(cardinalities=tuple(map(int, sizes)), width=case["proj_dim"])
        model = CrossTransformer(case["frames"], case["feature_dim"], config).double().eval()
        for size in sizes:
            stored = case["cardinalities"][size].items()
            weights = {".".join(n.rsplit("_", 1)): to_tensor(v) for n, v in stored if n != "logits"}
            model.tuples[size].load_state_dict(weights)
        assert torch.allclose(model.positions, to_tensor(case["positional_encoding"]), atol=1e-6)
        labels = torch.tensor(case["support_labels"])
        return model(to_tensor(case["support"]), labels, to_tensor(case["query"]))

    for size, expected in case["cardinalities"].items():
        assert torch.allclose(compute_logits([size]), to_tensor(expected["logits"]), atol=1e-6)
    logits, targets = (
        compute_logits(list(case["cardinalities"])),
        torch.tensor(case["query_labels"]),
    )
    assert torch.allclose(logits, to_tensor(case["logits"]), atol=1e-6)
    loss = torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
    assert loss.item() == pytest.approx(case["loss_sum"], abs=1e-5)


def test_parameter_and_tuple_counts_match_paper():
    with torch.device("meta"):
        pairs, triples = CrossTransformer(8, 2048, TrxConfig()).sizes
    assert [sum(p.numel() for p in size.parameters()) for size in (pairs, triples)] == [
        9_441_792,
        14_160_384,
    ]
    assert [len(tuples.members) for tuples in build_model(cardinalities=(1, 2, 3, 4)).sizes] == [
        comb(8, size) for size in (1, 2, 3, 4)
    ]
    assert [len(tuples.members) for tuples in build_model(max_tuples=30).sizes] == [28, 30]
    with pytest.raises(UsageError, match="cardinalities"):
        MatcherConfig(backbone="resnet50", cues=False, frames=4, cardinalities=(5,))


def test_projecting_frames_equals_projecting_tuples(episode):
    fast, plain = build_model(), build_model(shortcut=False)
    outputs = [model(*episode) for model in (fast, plain)]
    assert torch.allclose(*outputs, atol=1e-12)
    for output in outputs:
        output.square().sum().backward()
    for actual, reference in zip(fast.parameters(), plain.parameters(), strict=True):
        assert torch.allclose(actual.grad, reference.grad, atol=1e-9)


def test_attention_is_normalized_per_class(episode):
    (support, labels, queries), model = episode, build_model()
    logits = model(*episode)
    assert torch.allclose(model(support.flip(0), labels.flip(0), queries), logits)
    duplicated = torch.cat([torch.arange(6), torch.where(labels == 0)[0]])
    assert torch.allclose(model(support[duplicated], labels[duplicated], queries), logits)
    moved = model(support + (labels == 1)[:, None, None], labels, queries)
    assert torch.isclose(moved, logits).all(0).tolist() == [True, False, True]
    assert torch.allclose(model(support, labels, queries[:1]), logits[:1])
    by_video = build_model(attend="video")(*episode)
    assert torch.isclose(by_video, logits).all(0).tolist() == [False, True, False]


@pytest.mark.parametrize(("sizes", "is_order_sensitive"), [((2,), True), ((1,), False)])
def test_order_sensitivity_requires_cardinality_above_one(episode, sizes, is_order_sensitive):
    (support, labels, queries), model = episode, build_model(cardinalities=sizes, positions=False)
    same = torch.allclose(model(*episode), model(support, labels, queries.flip(1)))
    assert same != is_order_sensitive


def test_episodic_training_generalizes_to_new_classes():
    def sample_episode():  # Two channels are discriminative; the others are high-variance noise.
        patterns = torch.randn(3, 1, 8, 12) * (torch.arange(12) < 2)
        videos = (patterns + 3 * torch.randn(3, 4, 8, 12) * (torch.arange(12) >= 2)).double()
        labels = torch.arange(3).repeat_interleave(2)
        return videos[:, :2].flatten(0, 1), labels, videos[:, 2:].flatten(0, 1)

    def get_accuracy():
        return np.mean(
            [(model(*(e := sample_episode())).argmax(1) == e[1]).double().mean() for _ in range(40)]
        )

    model = build_model(cardinalities=(2,))
    before, optimizer = get_accuracy(), torch.optim.Adam(model.parameters(), 0.02)
    for episode in (sample_episode() for _ in range(200)):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(*episode), episode[1]).backward()
        optimizer.step()
    assert before < 0.5 < 0.75 < get_accuracy()


@pytest.mark.parametrize("cue", ["look", "order"])
def test_matcher_selects_cue_from_support_set(cue):
    torch.manual_seed(0)
    matcher = build_matcher_network(MatcherConfig(cardinalities=(2,), width=64, dropout=0)).eval()
    matcher.initialize(torch.zeros(512), torch.randn(600, 512))
    # One cue is shared within a class; the other is random per video.
    shared, private = (
        torch.randn(2, 1, 512) + 0.5 * torch.randn(2, 25, 512),
        torch.randn(2, 25, 512),
    )
    clips, drift = (shared, private) if cue == "look" else (private, shared)
    frames = clips[:, :, None] + 0.3 * torch.linspace(-1, 1, 8)[:, None] * drift[:, :, None]
    tuples = matcher.embed(clips.flatten(0, 1), frames.flatten(0, 1)).unflatten(0, (2, 25))
    predictions = matcher.classify(tuples[:, :5], tuples[:, 5:].flatten(0, 1)).argmax(1)
    assert predictions.tolist() == [0] * 20 + [1] * 20


@given(st.integers(0, 1000), st.integers(1, 4), st.integers(1, 5))
def test_support_and_query_sources_are_disjoint(seed, shot, queries):
    rng = np.random.default_rng(seed)
    sources = np.concatenate([rng.permutation(12) // 3 + 4 * c for c in range(5)])
    members = list(np.arange(60).reshape(5, 12))
    support, query_rows = EpisodeSampler(members, sources, 3, shot, queries).draw(rng)
    assert (support.shape, query_rows.shape) == ((3, shot), (3, queries))
    assert not set(sources[support].ravel()) & set(sources[query_rows].ravel())
    assert len(set(support.ravel())) == support.size
    assert (np.hstack([support, query_rows]) // 12 == support[:, :1] // 12).all()
