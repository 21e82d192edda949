"""Hadamard matrices and their stand-ins: orthogonal, with entries of like magnitude.

Each function computes the entries at given rows and columns. So the first few columns
of a large matrix need no more memory than they take themselves.
"""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def dense(size: int, row: Array, column: Array) -> Array:
    """A Hadamard matrix if Kronecker products give one, and otherwise Hartley's."""
    orders = _paley_orders(size)
    if orders is None:
        angles = 2 * np.pi * np.arange(size) / size
        # The product of two indices is below the number of entries, so it fits 32 bits.
        index = row.astype(jnp.uint32) * column.astype(jnp.uint32) % size
        return jnp.asarray((np.cos(angles) + np.sin(angles)) / size**0.5)[index]
    matrix = jnp.asarray(size**-0.5)
    for order in orders:
        matrix *= _paley(order, row % order, column % order)
        row, column = row // order, column // order
    return matrix * _sylvester(row, column)


def _sylvester(row: Array, column: Array) -> Array:
    """The sign is the parity of the bits that the two indices share."""
    return jnp.where(jax.lax.population_count(row & column) % 2 == 1, -1.0, 1.0)


@functools.cache
def _paley_orders(size: int) -> tuple[int, ...] | None:
    """Orders of Paley's matrices whose product, times a power of two, is the size."""
    if size.bit_count() == 1:
        return ()
    for order in range(12, size + 1, 4):
        fits = size % order == 0 and order.bit_count() > 1 and _field_size(order)
        if fits and (others := _paley_orders(size // order)) is not None:
            return order, *others
    return None


def _field_size(order: int) -> int | None:
    """The size q of Paley's finite field, for a matrix of order q + 1 or 2(q + 1)."""
    sizes = [order - 1] + [order // 2 - 1] * (order % 8 == 4)
    return next((size for size in sizes if _prime_power(size)), None)


def _prime_power(number: int) -> tuple[int, int] | None:
    prime = next(factor for factor in range(2, number + 1) if number % factor == 0)
    degree = round(math.log(number, prime))
    return (prime, degree) if prime**degree == number else None


def _paley(order: int, row: Array, column: Array) -> Array:
    size = _field_size(order)
    assert size is not None
    if size == order - 1:
        return jnp.where(row == column, 1.0, _conference(size, row, column))
    # Paley's second construction replaces each ±1 of the conference matrix with ± the
    # 2×2 Hadamard matrix, and each 0 with that matrix in reverse order.
    outer = _conference(size, row // 2, column // 2)
    flipped = _sylvester(1 - row % 2, 1 - column % 2)
    return jnp.where(outer == 0, flipped, outer * _sylvester(row % 2, column % 2))


def _conference(size: int, row: Array, column: Array) -> Array:
    """Paley's conference matrix: the quadratic character of row − column, bordered."""
    prime, degree = _prime_power(size) or (size, 1)
    places = [prime**place for place in range(degree)]
    difference = sum((row // at - column // at) % prime * at for at in places)
    inside = jnp.asarray(_quadratic_character(prime, degree))[difference]
    border = jnp.where(column == size, 1.0, 1.0 if size % 4 == 1 else -1.0)
    entries = jnp.where((row == size) | (column == size), border, inside)
    return jnp.where(row == column, 0.0, entries)


def _quadratic_character(prime: int, degree: int) -> np.ndarray:
    """1 for each square of the finite field, and −1 for each other nonzero element.

    An element is a polynomial in x, whose coefficients are the digits of its index.
    This tries each way to reduce x^degree, until the powers of x reach every nonzero
    element. The even powers are then the squares.
    """
    size = prime**degree
    for rule in itertools.product(range(1, prime), *[range(prime)] * (degree - 1)):
        character, digits = np.zeros(size), [1] + [0] * (degree - 1)
        for sign in itertools.cycle((1, -1)):
            element = sum(digit * prime**place for place, digit in enumerate(digits))
            if character[element]:
                break
            character[element] = sign
            shifted = zip([0, *digits[:-1]], rule, strict=True)
            digits = [(digit + digits[-1] * part) % prime for digit, part in shifted]
        if character[1:].all():
            break
    return character
