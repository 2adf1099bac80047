"""The layers against the paper's equations, worked through in plain numpy."""

import math

import numpy as np
import pytest
import torch

from agcosplace_ros.network.aggregation import GeM, build_aggregation
from agcosplace_ros.network.attention import AttentionalLayer, PositionEncoding


def apply_linear(layer, vector):
    weight, bias = layer.weight.detach().numpy(), layer.bias.detach().numpy()
    return weight.reshape(len(bias), -1) @ vector + bias


@pytest.mark.parametrize(("channels", "key_width"), [(8, 2), (512, 128)])
@torch.no_grad()
def test_attention_follows_equations_3_to_5(channels, key_width):
    torch.manual_seed(0)
    layer = AttentionalLayer(channels).double().eval()
    first, norm, _, last = layer.mlp
    last.reset_parameters()
    for statistic in norm.weight, norm.bias, norm.running_mean, norm.running_var:
        statistic.uniform_(0.2, 1)
    features = 3 * torch.randn(2, channels, 2, 3, dtype=torch.float64)
    for image, output in zip(features.numpy(), layer(features).numpy(), strict=True):
        nodes = image.reshape(channels, -1).T
        q, k, v = (
            np.array([apply_linear(part, node) for node in nodes])
            for part in (layer.query, layer.key, layer.value)
        )
        for index, node in enumerate(nodes):
            message = []
            for head in np.split(np.arange(channels), 4):
                scores = np.exp(k[:, head] @ q[index, head] / math.sqrt(key_width))
                message.extend(scores / scores.sum() @ v[:, head])
            hidden = apply_linear(
                first, np.concatenate([node, apply_linear(layer.merge, np.array(message))])
            )
            hidden = (hidden - norm.running_mean.numpy()) / np.sqrt(norm.running_var.numpy() + 1e-5)
            hidden = np.maximum(hidden * norm.weight.numpy() + norm.bias.numpy(), 0)
            assert output.reshape(channels, -1)[:, index] == pytest.approx(
                node + apply_linear(last, hidden)
            )


def test_untrained_attention_changes_nothing():
    features = torch.randn(2, 16, 3, 3)
    assert torch.equal(AttentionalLayer(16)(features), features)


@torch.no_grad()
def test_gem_is_the_cube_root_of_the_mean_cube_and_clamps_negatives():
    features = torch.tensor([[[[1.0, 2], [3, 4]], [[-5, 0], [0, 2]]]])
    gem = GeM()
    assert gem(features).flatten().tolist() == pytest.approx([25 ** (1 / 3), 2 ** (1 / 3)])
    gem.p.fill_(1)
    assert gem(features).flatten().tolist() == pytest.approx([2.5, 0.5], abs=1e-5)


@torch.no_grad()
def test_aggregation_normalises_each_cell_then_pools_projects_and_normalises():
    aggregation = build_aggregation(2, 3)
    features = torch.tensor([[[[3.0, 0]], [[4, 7]]]])
    projected = apply_linear(aggregation[3], np.cbrt([0.6**3 / 2, (0.8**3 + 1) / 2]))
    expected = projected / np.linalg.norm(projected)
    assert aggregation(features)[0].numpy() == pytest.approx(expected, abs=1e-5)


def test_position_encoding_is_sinusoids_of_the_row_and_the_column():
    at_row_2_column_3 = PositionEncoding(8)(torch.zeros(1, 8, 4, 5))[0, :, 2, 3]
    expected = [f(x * rate) for x in (2, 3) for f in (math.sin, math.cos) for rate in (1, 0.01)]
    assert at_row_2_column_3.tolist() == pytest.approx(expected, abs=1e-6)
