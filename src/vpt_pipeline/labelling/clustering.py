"""Class discovery: k-means clusters of texts, named by their keywords. Commands and pages call them groups."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, compress

import numpy as np
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from vpt_pipeline.classifier.distillation import sample_distinct_texts
from vpt_pipeline.classifier.model import PREDICTION_BATCH_SIZE, Model
from vpt_pipeline.config.settings import Settings
from vpt_pipeline.data.language import split_words
from vpt_pipeline.data.near_duplicates import Boilerplate
from vpt_pipeline.data.normalization import get_duplicate_key, is_placeholder, is_wordless, normalize_text
from vpt_pipeline.encoders.features import Features, l2_normalize
from vpt_pipeline.encoders.featurizer import Featurizer
from vpt_pipeline.errors import VptError
from vpt_pipeline.labelling.trainer import TableTrainer
from vpt_pipeline.methods.multiview.views import center_views, concatenate_views, get_view_weights
from vpt_pipeline.progress import create_progress_bar
from vpt_pipeline.storage.outputs import Output
from vpt_pipeline.tables import RowBatch, Table, write_table, write_with_added_columns

MIN_CLUSTERING_TEXTS = 10
MAX_CLUSTERING_TEXTS = 5000
MAX_CLUSTER_COUNT = 200
PCA_DIMENSION = 128
WHITENING_EXPONENT = 0.35  # each component is divided by this power of its deviation, so style does not dominate topic
NEIGHBOR_COUNT_RANGE = (5, 20)
KEYWORD_COUNT = 6
MAX_KEYWORD_LENGTH = 20
MAX_KEYWORD_SCAN_CHARACTERS = 300  # keywords come from this prefix of each text
PRINTED_EXAMPLE_COUNT = 3
PRINTED_EXAMPLE_LENGTH = 70
_STOP_WORDS = ENGLISH_STOP_WORDS | {
    *["一个", "一下", "什么", "怎么", "这个", "那个", "没有", "可以", "就是", "还是", "但是", "因为", "所以", "居然"],
    *["我们", "你们", "他们", "自己", "非常", "真的", "不是", "如何", "为什么", "哪些", "这么", "现在", "觉得"],
    *["did", "does", "yes", "just", "want", "like", "need", "know", "don", "hello", "hi", "thanks"],
}


@dataclass(frozen=True)
class TextCluster:
    name: str
    keywords: list[str]
    member_indices: list[int]  # by decreasing similarity to the centroid


@dataclass(frozen=True)
class PcaProjection:
    """A partially whitened PCA of the centered, weighted and concatenated feature views."""

    view_weights: dict[str, float]
    view_means: Features
    pca: PCA

    @classmethod
    def fit(cls, features: Features, settings: Settings) -> PcaProjection:
        view_weights = get_view_weights(settings)
        view_means = {view: features[view].mean(axis=0) for view in view_weights}
        matrix = concatenate_views(center_views(features, view_means), view_weights)
        return cls(view_weights, view_means, PCA(min(PCA_DIMENSION, *matrix.shape), random_state=0).fit(matrix))

    def transform(self, features: Features) -> np.ndarray:
        """Return L2-normalized embeddings of shape [texts, components]."""
        components = self.pca.transform(concatenate_views(center_views(features, self.view_means), self.view_weights))
        return l2_normalize(components / (self.pca.explained_variance_ + 1e-6) ** (WHITENING_EXPONENT / 2))


class BodyExtractor:
    """Removes markup from a text, and the boilerplate (greetings and signatures) that recurs in `texts`."""

    def __init__(self, featurizer: Featurizer, texts: Sequence[str]) -> None:
        self._featurizer = featurizer
        self._boilerplate = Boilerplate.fit([featurizer.get_encoded_text(text) for text in texts])

    def extract_body(self, text: str) -> str:
        return self._boilerplate.strip(self._featurizer.get_encoded_text(text))


@dataclass(frozen=True)
class ClusteringResult:
    """The clusters of a sample of a table's texts, and the state needed to assign the other texts to them."""

    texts: list[str]
    clusters: list[TextCluster]
    featurizer: Featurizer
    body_extractor: BodyExtractor
    projection: PcaProjection
    centroids: np.ndarray  # [clusters, components]
    model: Model | None  # if set, only texts that are out of its scope are clustered

    def format_summary(self) -> Iterator[str]:
        """Yield lines with each cluster's name, size, keywords and most central texts."""
        text_kind = "distinct out-of-scope" if self.model else "distinct"
        yield f"Found {len(self.clusters)} groups in {len(self.texts):,} {text_kind} texts:"
        for cluster in self.clusters:
            yield f"\n{cluster.name}  ({len(cluster.member_indices):,} texts; {', '.join(cluster.keywords)})"
            for index in cluster.member_indices[:PRINTED_EXAMPLE_COUNT]:
                words = self.body_extractor.extract_body(self.texts[index]).split()
                yield f"    {' '.join(words)[:PRINTED_EXAMPLE_LENGTH]}"

    def write_classes(self, output: Output) -> None:
        """Write each cluster's name and keywords as a table that --classes accepts."""
        rows = ((cluster.name, " ".join(cluster.keywords)) for cluster in self.clusters)
        write_table(output, ["name", "description"], rows)

    def write_assignments(self, table: Table, output: Output) -> None:
        """Write `table` with a column `group`. A text that was not sampled is assigned to the nearest centroid."""
        name_by_key = {
            get_duplicate_key(self.texts[index]): cluster.name
            for cluster in self.clusters
            for index in cluster.member_indices
        }
        row_count = sum(1 for _ in table.iter_rows())

        def assign_batches() -> Iterator[tuple[RowBatch, list[list[str | None]]]]:
            with create_progress_bar(row_count, "Assigning groups", "rows") as progress_bar:
                for batch in table.iter_batches(PREDICTION_BATCH_SIZE):
                    name_by_text = {text: name_by_key.get(get_duplicate_key(text)) for text in batch.texts}
                    unassigned_texts = [text for text, name in name_by_text.items() if text and not name]
                    name_by_text |= self._assign_to_nearest_centroid(unassigned_texts)
                    yield batch, [[name_by_text[text] for text in batch.texts]]
                    progress_bar.update(len(batch.texts))

        write_with_added_columns(output, table, row_count, ["group"], assign_batches())

    def _assign_to_nearest_centroid(self, texts: list[str]) -> dict[str, str]:
        """Return a cluster name by text, omitting placeholders and texts that are in the model's scope."""
        texts = _filter_out_of_scope([text for text in texts if not is_placeholder(text)], self.model)
        if not texts:
            return {}
        features = self.featurizer([self.body_extractor.extract_body(text) for text in texts])
        cluster_indices = (self.projection.transform(features) @ self.centroids.T).argmax(axis=1).tolist()
        return {text: self.clusters[index].name for text, index in zip(texts, cluster_indices, strict=True)}


def cluster_table(table: Table, settings: Settings, cluster_count: int | None, model: Model | None) -> ClusteringResult:
    """Cluster a sample of the table's distinct texts or, with a `model`, only those that are out of its scope."""
    sampled_texts = sample_distinct_texts((row.text for row in table.iter_rows()), MAX_CLUSTERING_TEXTS)
    texts = _filter_out_of_scope(sampled_texts, model)
    if len(texts) < MIN_CLUSTERING_TEXTS:
        text_kind = "out-of-scope" if model else "distinct"
        raise VptError(f"Clustering requires at least {MIN_CLUSTERING_TEXTS} {text_kind} texts, got {len(texts)}.")
    featurizer = TableTrainer(settings, texts).featurizer
    body_extractor = BodyExtractor(featurizer, sampled_texts)
    bodies = [body_extractor.extract_body(text) for text in texts]
    features = featurizer(bodies)
    projection = PcaProjection.fit(features, featurizer.settings)
    embeddings = projection.transform(features)
    clusters = find_clusters(bodies, embeddings, cluster_count)
    centroids = l2_normalize(np.stack([embeddings[cluster.member_indices].mean(axis=0) for cluster in clusters]))
    return ClusteringResult(texts, clusters, featurizer, body_extractor, projection, centroids, model)


def find_clusters(texts: Sequence[str], embeddings: np.ndarray, cluster_count: int | None = None) -> list[TextCluster]:
    """Return k-means clusters of the smoothed `embeddings` [texts, dimension], by decreasing size.

    `cluster_count` defaults to sqrt(len(texts)) / 2. That errs high, because merging is easier than splitting.
    """
    cluster_count = cluster_count or max(2, round(len(texts) ** 0.5 / 2))
    cluster_count = min(cluster_count, len(texts) // 2)
    neighbor_count = int(np.clip(len(texts) // (4 * cluster_count), *NEIGHBOR_COUNT_RANGE))
    smoothed = _smooth_embeddings(embeddings, neighbor_count)
    assignments = KMeans(cluster_count, n_init=5, random_state=0).fit_predict(smoothed)

    word_sets = [_find_keyword_candidates(text) for text in texts]
    document_counts = Counter(chain.from_iterable(word_sets))
    clusters: list[TextCluster] = []
    for cluster_index, _ in Counter(assignments.tolist()).most_common():
        members = np.flatnonzero(assignments == cluster_index)
        similarity = embeddings[members] @ smoothed[members].mean(axis=0)
        member_indices = members[np.argsort(-similarity, kind="stable")].tolist()
        keywords = _select_keywords([word_sets[index] for index in member_indices], document_counts, len(texts))
        clusters.append(TextCluster(_create_cluster_name(keywords, clusters), keywords, member_indices))
    return clusters


def _filter_out_of_scope(texts: Sequence[str], model: Model | None) -> list[str]:
    """Return the texts that are out of the scope of `model`, or all of them if it is None."""
    if model is None:
        return list(texts)
    return list(compress(texts, model.predict_in_batches(texts).out_of_scope))


def _smooth_embeddings(embeddings: np.ndarray, neighbor_count: int) -> np.ndarray:
    """Average each embedding over one and two steps in the k-nearest-neighbor graph, which separates the clusters."""
    text_count = len(embeddings)
    neighbor_count = min(neighbor_count, text_count // 3)
    neighbors = np.argpartition(-embeddings @ embeddings.T, neighbor_count, axis=1)[:, : neighbor_count + 1]
    row_indices = np.repeat(np.arange(text_count), neighbor_count + 1)
    edge_weights = np.ones(len(row_indices), np.float32)
    adjacency = sparse.csr_array((edge_weights, (row_indices, neighbors.ravel())), (text_count, text_count))
    adjacency = adjacency + adjacency.T
    transition = sparse.diags_array(1 / adjacency.sum(axis=1)) @ adjacency
    one_step = transition @ embeddings
    return l2_normalize(transition @ one_step + one_step / 2)


def _find_keyword_candidates(text: str) -> set[str]:
    words = split_words(text[:MAX_KEYWORD_SCAN_CHARACTERS].lower())
    if len(text) > MAX_KEYWORD_SCAN_CHARACTERS:
        words = words[:-1]  # the last word may be truncated
    return {
        word
        for word in words
        if 1 < len(word) <= MAX_KEYWORD_LENGTH and not is_wordless(word) and normalize_text(word) not in _STOP_WORDS
    }


def _select_keywords(word_sets: list[set[str]], document_counts: Counter[str], text_count: int) -> list[str]:
    """Return the top words by p * log(p / q), for document frequencies p in the cluster and q in all texts."""
    scores = {}
    for word, count in Counter(chain.from_iterable(word_sets)).items():
        frequency = count / len(word_sets)
        scores[word] = frequency * np.log(frequency * text_count / document_counts[word])
    return sorted(scores, key=lambda word: (-scores[word], word))[:KEYWORD_COUNT]


def _create_cluster_name(keywords: list[str], previous_clusters: Sequence[TextCluster]) -> str:
    """Return the shortest unused prefix of two or more `keywords`, or else a numbered name."""
    used_names = {"", *(cluster.name for cluster in previous_clusters)}
    candidates = (" ".join(keywords[:length]) for length in range(2, KEYWORD_COUNT + 1))
    return next((name for name in candidates if name not in used_names), f"group {len(previous_clusters) + 1}")
