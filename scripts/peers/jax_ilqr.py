"""Speed yardstick: control-limited iLQR in one jitted JAX function."""

import jax
import jax.numpy as jnp

jax.config.update("jax_enable_x64", True)


def prepare(problem, tolerance):
    """Compile, and return a function that solves the problem and gives its cost."""
    nx, nu = len(problem.terminal), len(problem.lower)
    bounded, reference = bool(jnp.isfinite(problem.lower).any()), jnp.asarray(problem.reference)

    def step(z):
        similarity = jnp.exp(-0.5 * ((z / problem.lengthscales - problem.basis) ** 2).sum(1))
        return problem.nominal(z[:nx], z[nx:], jnp, jnp.stack) + problem.weights @ similarity

    def rollout(path, gains, offsets):
        def advance(x, row):
            old, K, k = row
            z = jnp.concatenate([x, jnp.clip(old[nx:] + k + (K * (x - old[:nx])).sum(1), problem.lower, problem.upper)])
            return step(z), z

        last, rows = jax.lax.scan(advance, path[0, :nx], (path[:-1], gains, offsets))
        path = jnp.vstack([rows, jnp.pad(last, (0, nu))])
        error = (path - reference) ** 2
        return path, (error[:-1] @ problem.stage).sum() + error[-1, :nx] @ problem.terminal

    def solve_free(H, right, free):
        """H⁻¹ right on the free inputs, by unrolled elimination: a LAPACK call per step would cost more."""
        rows = jnp.hstack([jnp.where(free[:, None] & free, H, jnp.eye(nu)), right * free[:, None]])
        for a in range(nu):
            pivot = rows[a] / rows[a, a]
            rows = (rows - rows[:, a : a + 1] * pivot).at[a].set(pivot)
        return rows[:, nu:]

    def times(a, b):
        return (a[:, :, None] * b).sum(1) if nx < 8 else a @ b

    def backward(path):
        def retreat(value, row):
            (P, p), (F, z, goal) = value, row
            Q = jnp.diag(2 * problem.stage) + times(F.T, times(P, F))
            q = 2 * problem.stage * (z - goal) + (F * p[:, None]).sum(0)
            H, k, free = Q[nx:, nx:], jnp.zeros(nu), jnp.ones(nu, bool)
            low, high = problem.lower - z[nx:], problem.upper - z[nx:]
            for _ in range(nu + 1 if bounded else 1):  # projected Newton on the box
                slope = q[nx:] + (H * k).sum(1)
                free = ~(((k <= low) & (slope > 0)) | ((k >= high) & (slope < 0)))
                k = jnp.clip(k - solve_free(H, slope[:, None], free)[:, 0], low, high)
            K = -solve_free(H, Q[nx:, :nx], free)
            P = Q[:nx, :nx] + times(Q[:nx, nx:], K)
            p = q[:nx] + (Q[:nx, nx:] * k).sum(1) + (K * (q[nx:] + (H * k).sum(1))[:, None]).sum(0)
            return ((P + P.T) / 2, p), (K, k, -k @ q[nx:] - k @ H @ k / 2)

        end = jnp.diag(2 * problem.terminal), 2 * problem.terminal * (path[-1] - reference[-1])[:nx]
        jacobians = jax.vmap(jax.jacfwd(step))(path[:-1])
        gains, offsets, gain = jax.lax.scan(retreat, end, (jacobians, path[:-1], reference[:-1]), reverse=True)[1]
        return gains, offsets, gain.sum()

    def iterate(state):
        path, cost, _, count = state
        gains, offsets, expected = backward(path)
        done = (expected < tolerance * cost) & (count > 0)

        def search(trial):
            return (trial[0] / 2, *rollout(path, gains, trial[0] * offsets))

        size, new, new_cost = jax.lax.while_loop(
            lambda trial: ~done & ~(trial[2] < cost) & (trial[0] > 1e-4), search, (1.0, path, cost)
        )
        better = new_cost < cost
        return jnp.where(better, new, path), jnp.where(better, new_cost, cost), done | (size <= 1e-4), count + 1

    def solve(guess):
        start = guess, jnp.array(jnp.inf), jnp.array(False), 0
        return jax.lax.while_loop(lambda state: ~state[2] & (state[3] < 200), iterate, start)[1]

    guess = jnp.asarray(problem.guess)
    compiled = jax.jit(solve).lower(guess).compile()
    return lambda: float(compiled(guess))
