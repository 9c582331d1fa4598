"""Loaders for the public data sets that docs/data.md lists."""

import numpy as np
import pandas as pd


def sentences(folder, name="imdb"):
    # Some sentences hold U+0085 and stray quotes, which line and CSV readers trip over.
    text = (folder / "sentiment" / f"{name}_labelled.txt").read_bytes().decode()
    rows = [line.rsplit("\t", 1) for line in text.split("\n") if line]
    return [sentence for sentence, _ in rows], np.array([int(label) for _, label in rows])


def words(folder, name="imdb", binary=True):
    """A sparse sentences x words matrix, the labels and the words."""
    from sklearn.feature_extraction.text import CountVectorizer

    texts, labels = sentences(folder, name)
    vectorizer = CountVectorizer(binary=binary)
    return vectorizer.fit_transform(texts), labels, vectorizer.get_feature_names_out()


def splice(folder):
    """Bases as a (3190, 60) array of letters, and the classes."""
    rows = [line.split(",") for line in (folder / "splice/splice.data").read_text().splitlines()]
    return np.array([list(row[2].strip()) for row in rows]), np.array([row[0] for row in rows])


def arabidopsis(folder):
    """Genotypes (199 x 900, int8) and flowering time, which is NaN for 5 lines."""
    folder = folder / "genotypes"
    lines = pd.read_csv(folder / "chr1.fam", sep=r"\s+", header=None)[1]
    packed = np.concatenate([np.fromfile(folder / f"chr{k}.bed", np.uint8)[3:] for k in (1, 2, 3)])
    calls = (packed[:, None] >> np.array([0, 2, 4, 6])) & 3
    genotypes = np.array([2, -127, 1, 0], np.int8)[calls.reshape(900, -1)[:, : len(lines)].T]
    traits = pd.read_csv(folder / "pheno.txt", sep=r"\s+").set_index("IID")
    return genotypes, traits.loc[lines, "FT10"].to_numpy()
