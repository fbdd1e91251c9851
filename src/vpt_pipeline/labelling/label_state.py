"""Labelling events, and the state of a table's labels and classes that results from replaying them."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from vpt_pipeline.config.settings import TaskSettings
from vpt_pipeline.data.examples import Classes
from vpt_pipeline.data.labels import LABEL_SEPARATOR, flatten_labels, normalize_classes, rename_classes, split_label
from vpt_pipeline.data.loading import MAX_CLASS_COUNT, MAX_CLASS_NAME_LENGTH
from vpt_pipeline.data.normalization import get_class_key
from vpt_pipeline.errors import BilingualError
from vpt_pipeline.tables.provenance import LabelSource

MAX_DESCRIPTION_LENGTH = 1000

ClassName = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_CLASS_NAME_LENGTH)]
ClassDescription = Annotated[str, StringConstraints(strip_whitespace=True, max_length=MAX_DESCRIPTION_LENGTH)]


class BaseEvent(BaseModel):
    """One user action on the labelling page. Journals store the field names, except those with `exclude=True`."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class LabelEvent(BaseEvent):
    """Set the labels of one or more texts. Every dictionary except `classes` is keyed by text key."""

    do: Literal["label"]
    rows: dict[str, str]  # the new labels; an empty string removes a label
    source: Literal["bulk"] | None = None  # "bulk" if the labels are predictions that were accepted in one action
    classes: dict[ClassName, ClassDescription] = {}  # classes that the same event adds
    displayed_labels: dict[str, str] = Field(default={}, exclude=True)  # on the page, to detect concurrent edits
    replaced: dict[str, str] = {}  # the table's labels at event time; a later edit to the table overrides the event
    conflicts: dict[str, list[str]] = {}  # its other labels then: in duplicate rows, or saved after the session started


class SkipEvent(BaseEvent):
    do: Literal["skip"]
    row: str  # the text key


class DescribeEvent(BaseEvent):
    """Set a class's description, adding the class if it does not exist."""

    do: Literal["describe"]
    name: ClassName
    description: ClassDescription = ""
    is_new: bool = Field(default=False, exclude=True)  # if true, an existing class is an error


class RenameEvent(BaseEvent):
    """Rename the class `name`. If the class `to` exists, the two are merged."""

    do: Literal["rename"]
    name: ClassName
    to: ClassName


class RemoveEvent(BaseEvent):
    do: Literal["remove"]
    name: ClassName


class UndoEvent(BaseEvent):
    do: Literal["undo"]


Event = Annotated[
    LabelEvent | SkipEvent | DescribeEvent | RenameEvent | RemoveEvent | UndoEvent, Field(discriminator="do")
]


def remove_undone_events(events: Iterable[Event]) -> list[Event]:
    """Return `events` without each UndoEvent and the event that it reverts."""
    remaining_events: list[Event] = []
    for event in events:
        if not isinstance(event, UndoEvent):
            remaining_events.append(event)
        elif remaining_events:
            remaining_events.pop()
    return remaining_events


class LabelState:
    """The labels, label sources and classes of a table after a sequence of events. Labels are keyed by text key."""

    def __init__(
        self,
        table_labels: Mapping[str, str],
        table_sources: Mapping[str, LabelSource],
        table_classes: Classes,
        declared_classes: Classes,
        task: TaskSettings,
        events: Iterable[Event],
    ) -> None:
        """Replay `events`, which must contain no UndoEvent, on the table's normalized labels.

        `table_classes` are those that occur in any row, and `declared_classes` those from --class or --classes.
        """
        self.table_labels = table_labels
        self.table_sources = table_sources
        self.task = task
        self.applied_events = list(events)
        self._initial_classes = table_classes | declared_classes
        self._initial_declared_classes = declared_classes
        self._replay_events()

    def _replay_events(self) -> None:
        self.labels = dict(self.table_labels)  # in order of assignment, including bulk labels
        self.sources = dict(self.table_sources)
        self.classes = dict(self._initial_classes)
        self.declared_classes = set(self._initial_declared_classes)  # named explicitly, not only by a row's label
        self.renames: dict[str, str] = {}  # from each former class name to the current one
        self.replaced_labels: dict[str, set[str]] = {}  # class keys of the table's labels that events have replaced
        self.bulk_keys = {key for key, source in self.sources.items() if source is LabelSource.BULK}
        self.page_labelled_keys: set[str] = set()  # given a human label by an event
        self.batch_labelled_keys: set[str] = set()  # the subset whose event labelled several texts
        self.confirmed_keys: set[str] = set()  # given the same human label a second time
        self.skipped_keys: set[str] = set()
        for event in self.applied_events:
            self._apply_event(event)

    def get_declared_classes(self) -> Classes:
        """Return the classes that were named explicitly or that have a description."""
        return {
            name: description
            for name, description in self.classes.items()
            if name in self.declared_classes or description
        }

    def has_human_label(self, key: str) -> bool:
        return key in self.labels and key not in self.bulk_keys

    def is_reviewed(self, key: str) -> bool:
        """Return whether the user has labelled or skipped the text `key` individually."""
        if key in self.skipped_keys:
            return True
        return self.has_human_label(key) and key not in self.batch_labelled_keys

    def normalize_class_name(self, name: str) -> str:
        """Return `name` normalized, or the existing name that differs from it only in case, width or script."""
        if name in self.classes or name == self.task.other:
            return name
        name = self._normalize_new_name(name)
        class_key = get_class_key(name)
        existing_names = (*self.classes, self.task.other or "")
        return next((existing for existing in existing_names if get_class_key(existing) == class_key), name)

    def _normalize_new_name(self, name: str) -> str:
        classes = normalize_classes({name: ""}, self.task)  # empty if `name` normalizes to `task.other`
        return next(iter(classes), self.task.other or name)

    def normalize_event(self, event: Event) -> Event:
        """Return `event` with `normalize_class_name` applied to each class name."""
        match event:
            case LabelEvent():
                labels = filter(None, event.rows.values())
                used_names = {name for label in labels for name in split_label(label, self.task)}
                renames = {name: self.normalize_class_name(name) for name in (*used_names, *event.classes)}
                rows = {key: label and rename_classes(label, renames, self.task) for key, label in event.rows.items()}
                classes = {renames[name]: description for name, description in event.classes.items()}
                return event.model_copy(update={"rows": rows, "classes": classes})
            case RenameEvent():
                old_name = self.normalize_class_name(event.name)
                new_name = self.normalize_class_name(event.to)
                if new_name == old_name:  # only the case or the script changes
                    new_name = self._normalize_new_name(event.to)
                return event.model_copy(update={"name": old_name, "to": new_name})
            case DescribeEvent() | RemoveEvent():
                return event.model_copy(update={"name": self.normalize_class_name(event.name)})
        return event

    def validate_event(self, event: Event) -> None:
        """Raise BilingualError if `event` is invalid in the current state, which another tab may have changed."""
        required_names: list[str] = []
        added_names: list[str] = []
        match event:
            case LabelEvent():
                labels = list(filter(None, event.rows.values()))
                required_names = [name for name in flatten_labels(labels, self.task) if name not in event.classes]
                added_names = list(event.classes)
            case DescribeEvent() if event.is_new and event.name in self.classes:
                raise BilingualError(f"The class {event.name!r} already exists.", f"类别“{event.name}”已存在。")
            case DescribeEvent():
                added_names = [event.name]
            case RenameEvent():
                required_names = [event.name]
                added_names = [event.to]
            case RemoveEvent() if self._has_labelled_rows(event.name):
                raise BilingualError(
                    f"The class {event.name!r} has labelled rows. Merge it into another class, or relabel them.",
                    f"类别“{event.name}”还有已标注的行。请把它合并到其他类别，或重新标注这些行。",
                )
            case UndoEvent() if not self.applied_events:
                raise BilingualError("There is nothing to undo.", "没有可撤销的操作。")
        for name in required_names:
            if name not in self.classes:
                raise BilingualError(
                    f"The class {name!r} no longer exists. It may have been renamed or removed in another tab.",
                    f"类别“{name}”已不存在，可能已在另一个标签页中修改。",
                )
        for name in set(added_names) - self.classes.keys():
            self._validate_class_name(name)
        if len({*self.classes, *added_names}) > MAX_CLASS_COUNT and not isinstance(event, RenameEvent):
            raise BilingualError(
                f"The number of classes cannot exceed {MAX_CLASS_COUNT:,}.", f"最多只能有 {MAX_CLASS_COUNT:,} 个类别。"
            )

    def _validate_class_name(self, name: str) -> None:
        if name == self.task.other:
            raise BilingualError(
                f"The name {name!r} is reserved for out-of-scope rows. Choose another class name.",
                f"“{name}”用于不属于任何类别的行，不能作为类别名称。",
            )
        if LABEL_SEPARATOR in name or not name.isprintable():
            raise BilingualError(
                f"A class name cannot contain {LABEL_SEPARATOR} or a line break, got {name!r}.",
                f"类别名称不能包含 {LABEL_SEPARATOR} 或换行符。",
            )
        if self.task.levels and not all(name.split("/")):
            raise BilingualError(
                f"A class name must have the form parent/child, got {name!r}.", "请按“大类/小类”的格式填写名称。"
            )

    def _has_labelled_rows(self, class_name: str) -> bool:
        return class_name in flatten_labels(list(self.labels.values()), self.task)

    def add_event(self, event: Event) -> None:
        """Apply a validated `event`. An UndoEvent drops the last event and replays the others."""
        if isinstance(event, UndoEvent):
            self.applied_events.pop()
            self._replay_events()
        else:
            self.applied_events.append(event)
            self._apply_event(event)

    def _apply_event(self, event: Event) -> None:
        # Normalize again, because the table's most frequent variant of a name may have changed since the event.
        match event := self.normalize_event(event):
            case LabelEvent():
                for name, description in event.classes.items():
                    self.classes.setdefault(name, description)
                for key, label in event.rows.items():
                    self._apply_label(event, key, label)
            case SkipEvent():
                self.skipped_keys.add(event.row)
            case DescribeEvent():
                self.classes[event.name] = event.description
                self.declared_classes.add(event.name)
            case RenameEvent() if event.name in self.classes:
                self._rename_class(event.name, event.to)
            case RemoveEvent() if not self._has_labelled_rows(event.name):
                self.classes.pop(event.name, None)

    def _apply_label(self, event: LabelEvent, key: str, label: str) -> None:
        replaced_class_keys = set(map(get_class_key, [event.replaced.get(key, ""), *event.conflicts.get(key, ())]))
        has_human_table_label = key in self.table_sources and self.table_sources[key].is_human
        if has_human_table_label and get_class_key(self.table_labels[key]) not in replaced_class_keys:
            return  # the table was edited after the event
        previous_source = self.sources.get(key)
        human_source = previous_source if previous_source and previous_source.is_human else None
        is_bulk = event.source == "bulk"
        if is_bulk and human_source:
            return

        previous_label = self.labels.pop(key, None)
        if previous_label == label and key not in self.bulk_keys:
            self.confirmed_keys.add(key)
        self.replaced_labels.setdefault(key, set()).update(replaced_class_keys)
        self.sources.pop(key, None)
        for keys in (self.skipped_keys, self.bulk_keys, self.batch_labelled_keys):
            keys.discard(key)
        if not label:
            return
        self.labels[key] = label
        for name in flatten_labels([label], self.task):  # it may no longer be in the table or in --class
            self.classes.setdefault(name, "")
        if is_bulk:
            self.sources[key] = LabelSource.BULK
            self.bulk_keys.add(key)
            return
        self.page_labelled_keys.add(key)
        # A corrected row keeps its source. Removing it from the evaluation sample would bias the accuracy upward.
        self.sources[key] = human_source or LabelSource.CHOSEN
        if len(event.rows) > 1 and self.sources[key] is LabelSource.CHOSEN:
            self.batch_labelled_keys.add(key)

    def _rename_class(self, old_name: str, new_name: str) -> None:
        def rename(name: str) -> str:
            return new_name if name == old_name else name

        merged_description = self.classes.get(new_name) or self.classes[old_name]
        self.classes = {rename(name): description for name, description in self.classes.items()}
        self.classes[new_name] = merged_description
        self.declared_classes = set(map(rename, self.declared_classes))
        renames = {old_name: old_name} | self.renames
        self.renames = {former_name: rename(name) for former_name, name in renames.items()}
        renamed_labels = {
            label: rename_classes(label, {old_name: new_name}, self.task) for label in set(self.labels.values())
        }
        self.labels = {key: renamed_labels[label] for key, label in self.labels.items()}
