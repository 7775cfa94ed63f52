"""Entity extraction and entity-level F1 for the BIO, BIOES, BILOU and IO tagging schemes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

OUTSIDE = "O"
TAG_PREFIXES = "BIESLU"


class Entity(NamedTuple):
    """A typed, half-open range of word indices."""

    type: str
    start: int
    stop: int


def split_tag(tag: str) -> tuple[str, str]:
    """Split a tag such as `B-LOC` into its prefix, which may be empty, and its entity type."""
    return (tag[0], tag[2:]) if tag[1:2] == "-" and tag[0] in TAG_PREFIXES else ("", tag)


def extract_entities(tags: Sequence[str]) -> list[Entity]:
    """Group tags into entities. As in conlleval, an I tag that continues no entity starts one."""
    entities: list[Entity] = []
    is_open = False
    for index, tag in enumerate(tags):
        prefix, entity_type = split_tag(tag)
        if is_open and entities[-1].type == entity_type and prefix not in ("B", "S", "U"):
            entities[-1] = entities[-1]._replace(stop=index + 1)
        elif tag != OUTSIDE:
            entities.append(Entity(entity_type, index, index + 1))
        is_open = tag != OUTSIDE and prefix not in ("E", "S", "L", "U")
    return entities


def build_tag_set(observed_tags: Iterable[str]) -> list[str]:
    """Return O, then every combination of an observed entity type and a prefix of the detected scheme."""
    split_tags = [split_tag(tag) for tag in set(observed_tags) - {OUTSIDE}]
    observed_prefixes = {prefix for prefix, _ in split_tags if prefix}
    entity_types = sorted({entity_type for _, entity_type in split_tags})
    if not observed_prefixes:
        return [OUTSIDE, *entity_types]
    scheme = next(prefixes for prefixes in ("BI", "BIES", "BILU", TAG_PREFIXES) if observed_prefixes <= set(prefixes))
    return [OUTSIDE, *(f"{prefix}-{entity_type}" for entity_type in entity_types for prefix in scheme)]


def compute_entity_scores(targets: Iterable[Sequence[str]], predictions: Iterable[Sequence[str]]) -> dict[str, float]:
    """Return F1, precision, recall and F1 by type. An entity is correct only if its type and both boundaries are."""
    expected, predicted, correct = Counter[str](), Counter[str](), Counter[str]()
    for tag_lists in zip(targets, predictions, strict=True):
        expected_entities, predicted_entities = (set(extract_entities(tags)) for tags in tag_lists)
        expected.update(entity.type for entity in expected_entities)
        predicted.update(entity.type for entity in predicted_entities)
        correct.update(entity.type for entity in expected_entities & predicted_entities)
    return {
        "f1": 2 * correct.total() / max(expected.total() + predicted.total(), 1),
        "precision": correct.total() / max(predicted.total(), 1),
        "recall": correct.total() / max(expected.total(), 1),
    } | {f"f1/{name}": 2 * correct[name] / count for name, count in sorted((expected + predicted).items())}
