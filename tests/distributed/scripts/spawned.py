"""Trains inside a process that multiprocessing has spawned, as a sweep does."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor


def tower(model, x, y):
    return model(x).square().mean()


def train():
    from tests.helpers import trainer

    return len(trainer(tower=tower, devices=2).fit(3)["loss"])


if __name__ == "__main__":
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print(pool.submit(train).result(), "steps")
