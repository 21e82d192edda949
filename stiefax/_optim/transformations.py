"""Turns rules and retractions into Optax transformations."""

from typing import Any

import jax.numpy as jnp
import optax

from stiefax._base import checks, leaf_checks
from stiefax._base.trees import PyTree
from stiefax._leaves import fields, leafwise
from stiefax._optim import rules, stages, states
from stiefax._optim.rules import Rule
from stiefax._step import retractions
from stiefax._step.retraction import Retraction


def block(rule: Rule) -> optax.GradientTransformationExtraArgs:
    """The block of a chain that turns gradients into the rule's directions."""

    def init(params: PyTree) -> optax.OptState:
        return fields.initial(rule.roles, params)

    def update(
        updates: PyTree, state: optax.OptState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, optax.OptState]:
        return stages.directions(rule, updates, state, params)

    return optax.GradientTransformationExtraArgs(init, update)


def last_block(retraction: Retraction) -> optax.GradientTransformationExtraArgs:
    """The block that ends a chain, and retracts whatever steps it is given."""
    checks.choice("retraction", retraction.kind, *retractions.DISPLACEMENTS)
    checks.retraction(*retraction[:4])
    checks.choice("repair", retraction.repair, False, True)
    checks.precision(retraction.precision)
    rule = rules.GivenStep(retraction.max_step, retraction.products)

    def init(params: PyTree) -> states.CayleyRetractionState:
        states.warn_if_off_manifold(leafwise.matrices(params), retraction.repair)
        return fields.initial(states.RETRACTION_ROLES, params)

    def update(
        updates: PyTree, state: optax.OptState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, states.CayleyRetractionState]:
        empty = optax.EmptyState()
        updates, _, state = stages.updates(
            rule, updates, empty, params, retraction, state
        )
        return updates, state

    return optax.GradientTransformationExtraArgs(init, update)


def fused(
    rule: Rule,
    learning_rate: optax.ScalarOrSchedule,
    retraction: Retraction,
    stateless_blocks: int = 0,
) -> optax.GradientTransformationExtraArgs:
    """The chain of the rule's block, a learning rate and a retraction, in one pass.

    It has that chain's state and results. It is faster, since the chain's last block
    has to check the point and project the step once more.

    Args:
      rule: makes the directions.
      learning_rate: a number or a schedule.
      retraction: takes the steps.
      stateless_blocks: how many empty states precede the rule's in the stored format.
    """
    checks.learning_rate(learning_rate)
    scaling = optax.scale_by_learning_rate(learning_rate)
    blocks = [optax.identity()] * stateless_blocks
    blocks += [block(rule), scaling, last_block(retraction)]

    def update(
        updates: PyTree, state: optax.OptState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, optax.OptState]:
        *empty, own, schedule, last = leaf_checks.chain_entries(state, len(blocks))
        rate, schedule = scaling.update(jnp.asarray(1.0), schedule)
        updates, own, last = stages.updates(
            rule, updates, own, params, retraction, last, jnp.asarray(rate)
        )
        return updates, (*empty, own, schedule, last)

    return optax.GradientTransformationExtraArgs(optax.chain(*blocks).init, update)
