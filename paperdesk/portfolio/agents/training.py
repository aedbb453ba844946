"""Training with the four stable-baselines3 algorithms on a vectorized environment."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import A2C, DDPG, DQN, PPO
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import VectorizedActionNoise
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from paperdesk.portfolio.agents.environments import ENVIRONMENT_COUNT, TradingEnvironment
from paperdesk.portfolio.agents.network import EMBEDDING_WIDTH, HIDDEN_WIDTH, Actor, Encoder, append_positions
from paperdesk.portfolio.agents.spec import AgentSpec
from paperdesk.signals.model import Weights
from paperdesk.signals.tensors import extract_weights

_MAX_REPLAY_BUFFER_SIZE = 1_000_000


class _FeaturesExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space: spaces.Box, sample_features: torch.Tensor) -> None:
        super().__init__(observation_space, EMBEDDING_WIDTH + observation_space.shape[0] - 1)
        self.encoder = Encoder(sample_features.shape[-1])
        self._sample_features = sample_features

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        return append_positions(
            self.encoder(self._sample_features[observations[:, 0].long()]), observations[:, 1:]
        )


class _GaussianActionNoise(VectorizedActionNoise):
    """DDPG's exploration noise in one draw. The library's loop over environments takes 20% of a fit."""

    def __init__(self, seed: int, action_count: int) -> None:
        self._generator = np.random.default_rng([seed, 1])
        self._shape = (ENVIRONMENT_COUNT, action_count)

    def __call__(self) -> np.ndarray:
        return self._generator.normal(0, 0.5, self._shape)

    def reset(self, indices: Iterable[int] | None = None) -> None:
        """Do nothing, since the noise is stateless."""


def train_agent(spec: AgentSpec, environment: TradingEnvironment, seed: int) -> Any:
    policy_options = {
        "features_extractor_class": _FeaturesExtractor,
        "features_extractor_kwargs": {"sample_features": torch.from_numpy(environment.sample_features)},
        "net_arch": [HIDDEN_WIDTH],
        "activation_fn": torch.nn.ReLU,
    }
    common_options: dict[str, Any] = {
        "gamma": spec.discount,
        "seed": seed,
        "device": "cpu",
        "policy_kwargs": policy_options,
    }
    off_policy_options: dict[str, Any] = {
        "buffer_size": min(spec.steps, _MAX_REPLAY_BUFFER_SIZE),
        "batch_size": 256,
        "train_freq": 1,
    }
    learner: Any
    if spec.algorithm == "dqn":
        off_policy_options |= {
            "learning_starts": ENVIRONMENT_COUNT,
            "target_update_interval": 16 * ENVIRONMENT_COUNT,
        }
        learner = DQN("MlpPolicy", environment, 2e-3, **off_policy_options, **common_options)
    elif spec.algorithm == "ppo":
        learner = PPO(
            "MlpPolicy",
            environment,
            2e-3,
            n_steps=8,
            batch_size=512,
            n_epochs=2,
            ent_coef=0.01,
            **common_options,
        )
    elif spec.algorithm == "a2c":
        learner = A2C("MlpPolicy", environment, 2e-3, n_steps=2, ent_coef=0.01, **common_options)
    else:
        off_policy_options |= {
            "learning_starts": 4 * ENVIRONMENT_COUNT,
            "action_noise": _GaussianActionNoise(seed, environment.positions.shape[1]),
        }
        learner = DDPG("MlpPolicy", environment, 1e-3, tau=0.05, **off_policy_options, **common_options)
    # The default logger creates a directory in /tmp for every fit.
    learner.set_logger(Logger(None, []))
    return learner.learn(spec.steps)


def extract_actor_weights(learner: Any, spec: AgentSpec) -> Weights:
    """Return the policy network's weights, without critics, target networks or optimizer state."""
    policy = learner.policy
    if spec.algorithm == "dqn":
        extractor, layers = policy.q_net.features_extractor, policy.q_net.q_net
    elif spec.algorithm == "ddpg":
        extractor, layers = policy.actor.features_extractor, policy.actor.mu
    else:
        extractor = policy.features_extractor
        layers = torch.nn.Sequential(*policy.mlp_extractor.policy_net, policy.action_net)
    actor = Actor(
        extractor.encoder.embed.in_features, extractor.features_dim - EMBEDDING_WIDTH, layers[2].out_features
    )
    actor.encoder.load_state_dict(extractor.encoder.state_dict())
    actor.head.load_state_dict(layers.state_dict())
    return extract_weights(actor)
