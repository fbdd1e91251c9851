// The Label view: one row, the model's prediction, and a keyboard shortcut for each action.
import {
  createElement, createField, formatList, formatPercent, getMessage, isComposing, setChildren, showError,
} from "./common.js";
import {
  MAX_NAME_LENGTH, addStateListener, createLabelEvent, formatLabel, getClassNames, getOtherLabel, isMultiLabel,
  postRowEvent, resolveClassName, showNextRow, showRow, splitLabel, store,
} from "./store.js";

const DIGIT_SHORTCUT_COUNT = 9;
const MAX_CLASS_BUTTONS = matchMedia("(max-width: 46rem)").matches ? 10 : 16;
const REACTION_TIME_MS = 500; // input this soon after another browser tab's change was meant for the previous content

const rowHeading = createElement("p.muted", { id: "heading" });
const rowText = createElement("p.row-text", { id: "text" });
const primaryAction = createElement("div.flex-row.control-row");
const searchInput = createField("input", getMessage("findOrAddClass"), {
  type: "search", maxLength: MAX_NAME_LENGTH, oninput: renderView, onkeydown: handleSearchKeyDown,
});
const classButtons = createElement("div.class-buttons", { id: "class-buttons" });
const hiddenClassNote = createElement("p.muted");
const secondaryActions = createElement("div.flex-row");
const classPicker = createElement("div.stack", {}, searchInput, classButtons);
const element = createElement("div.stack", {},
  rowHeading, rowText, primaryAction, classPicker, hiddenClassNote, secondaryActions);

let lastUpdate = null; // its row, its renames, and a signature of the rendered content
let classOrder = []; // the classes on the buttons when no search is active, in the order of their digit shortcuts
let selectedNames = []; // multi-label only
let newClassNames = []; // selected names that the user typed, and that are not classes yet
let hasChangedSelection = false;
let editedRowKey = null; // the row that was opened from the Browse view
let isSaving = false;
let ignoreInputUntil = 0;

const getSearchQuery = () => searchInput.value.trim();
const foldCase = (text) => text.normalize("NFKC").toLowerCase();
const isNewClassName = (name) => ![...getClassNames(), getOtherLabel()].map(foldCase).includes(foldCase(name));
const removeDuplicates = (items) => [...new Set(items)];

/** Return the label that Enter stores. For a possibly mislabelled row, it is the out-of-fold prediction. */
const getDefaultLabel = () => store.currentRow.prediction ?? store.currentRow.label;

/** Show a row from the Browse view, and return to that view once the row is labelled. */
export async function editRow(key) {
  if (!(await showRow(key))) return;
  editedRowKey = key;
  location.hash = "label";
}

function returnToBrowseView() {
  location.hash = "browse";
}

/** Send an event for the current row. A second one is rejected, not queued, because the next row is not visible yet. */
async function submitRowEvent(createEvent) {
  if (isSaving) return showError(getMessage("stillSaving", String(store.currentRow.number)));
  if (performance.now() < ignoreInputUntil) return showError(getMessage("rowChanged"));
  isSaving = true;
  element.ariaBusy = "true";
  const isSaved = await postRowEvent(createEvent);
  isSaving = false;
  element.ariaBusy = "false";
  if (isSaved && editedRowKey) {
    editedRowKey = null;
    returnToBrowseView();
  }
}

function submitLabel(names, addedNames = []) {
  const { currentRow } = store;
  submitRowEvent(() => createLabelEvent([[currentRow, names.join("|")]], addedNames));
}

const submitOtherLabel = () => submitLabel([getOtherLabel()]);

function skipRow() {
  const { key } = store.currentRow;
  submitRowEvent(() => ({ do: "skip", row: key }));
}

/** Label the current row with the class `name` or, for multi-label tasks, toggle its selection. */
function selectClass(name) {
  if (!name) return;
  const addedNames = name === getSearchQuery() && isNewClassName(name) ? [name] : [];
  if (isMultiLabel() && !isSaving) {
    hasChangedSelection = true;
    newClassNames = [...newClassNames, ...addedNames];
    if (selectedNames.includes(name)) selectedNames = selectedNames.filter((selectedName) => selectedName !== name);
    else selectedNames = [...selectedNames, name];
    classOrder = removeDuplicates([...classOrder, name]);
  } else {
    submitLabel([name], addedNames);
  }
  closeSearch();
}

/** Return whether Enter stores the default label when no class is selected. */
function canAcceptDefault() {
  if (!isMultiLabel()) return Boolean(getDefaultLabel());
  // A multi-label default is preselected, so an empty selection means that the user has rejected it.
  return !hasChangedSelection && getDefaultLabel() === getOtherLabel();
}

function getDefaultSelection() {
  const label = getDefaultLabel();
  return label && label !== getOtherLabel() ? splitLabel(label) : [];
}

function submitSelectionOrDefault() {
  if (selectedNames.length) submitLabel(selectedNames, newClassNames.filter((name) => selectedNames.includes(name)));
  else if (canAcceptDefault()) submitLabel([getDefaultLabel()]);
}

/** Return the matching class names, an exact match first, followed by `query` itself if it is a new name. */
function searchClasses(query) {
  const words = foldCase(query).split(/\s+/);
  const isExactMatch = (name) => foldCase(name) === foldCase(query);
  const matches = store.state.classes
    .filter(({ name, description }) => words.every((word) => foldCase(`${name} ${description}`).includes(word)))
    .map(({ name }) => name)
    .toSorted((first, second) => isExactMatch(second) - isExactMatch(first))
    .slice(0, MAX_CLASS_BUTTONS);
  return isNewClassName(query) ? [...matches, query] : matches;
}

function closeSearch() {
  searchInput.value = "";
  searchInput.blur();
  renderView();
}

function createShortcutButton(selector, shortcut, caption, onclick, properties = {}) {
  return createElement(selector, { onclick, ...properties }, shortcut && createElement("kbd", {}, shortcut), caption);
}

function getClassShortcut(index) {
  if (getSearchQuery()) return index === 0 ? "↵" : null;
  return index < DIGIT_SHORTCUT_COUNT ? String(index + 1) : null;
}

function createClassButton(name, index) {
  const existingClass = store.state.classes.find((classInfo) => classInfo.name === name);
  const caption = existingClass ? name : getMessage("newClass", name);
  const properties = { title: existingClass?.description ?? "" };
  if (isMultiLabel()) properties.ariaPressed = String(selectedNames.includes(name));
  return createShortcutButton("button", getClassShortcut(index), caption, () => selectClass(name), properties);
}

function createSubmitButton(messageId, label) {
  const shortcut = getSearchQuery() ? null : "↵";
  return createShortcutButton("button.primary", shortcut, getMessage(messageId, label), submitSelectionOrDefault);
}

function createPrimaryAction({ prediction, confidence }) {
  if (selectedNames.length) return createSubmitButton("confirmSelection", formatList(selectedNames));
  if (canAcceptDefault()) {
    return [
      createSubmitButton(prediction ? "acceptPrediction" : "keepLabel", formatLabel(getDefaultLabel())),
      confidence && createElement("span.muted", {}, formatPercent(confidence)),
    ];
  }
  if (store.state.classes.length) {
    return createElement("p.muted", {}, getMessage(prediction ? "chooseClass" : "noPrediction"));
  }
  return [
    createElement("p.grow", {}, getMessage("noClasses")),
    createElement("button.primary", { onclick: () => (location.hash = "discover") }, getMessage("findClusters")),
  ];
}

export function formatConflicts(row) {
  const items = row.conflicts.map(([number, label]) => getMessage("labelInRow", String(number), formatLabel(label)));
  return getMessage("conflictingLabels", formatList(items));
}

function formatHeading(row) {
  const parts = [getMessage("rowNumber", String(row.number))];
  if (row.conflicts) parts.push(formatConflicts(row));
  else if (row.label) parts.push(getMessage(row.isBulk ? "acceptedInBulkAs" : "labelledAs", formatLabel(row.label)));
  if (row.isRandom) parts.push(getMessage("randomQuery"));
  else if (row.prediction && !row.label && !editedRowKey) parts.push(getMessage("informativeQuery"));
  return parts.join(" · ");
}

function renderView() {
  const { currentRow, state } = store;
  for (const part of [rowHeading, primaryAction, classPicker, hiddenClassNote, secondaryActions]) {
    part.hidden = !currentRow;
  }
  rowText.textContent = currentRow?.text ?? getMessage("allRowsReviewed");
  if (!currentRow) return;

  const query = getSearchQuery();
  rowHeading.textContent = formatHeading(currentRow);
  // Search results keep the grid's height, or a shorter page would scroll and move the search input.
  classButtons.style.minHeight = query ? `${classButtons.offsetHeight}px` : "";
  setChildren(primaryAction, createPrimaryAction(currentRow));
  setChildren(classButtons, (query ? searchClasses(query) : classOrder).map(createClassButton));
  hiddenClassNote.hidden = state.classes.length <= classOrder.length;
  hiddenClassNote.textContent = getMessage("moreClasses", state.classes.length - classOrder.length);
  setChildren(secondaryActions,
    createShortcutButton("button", "0", getMessage("noneOfThese"), submitOtherLabel),
    editedRowKey
      ? createShortcutButton("button", "Esc", getMessage("backToList"), returnToBrowseView)
      : createShortcutButton("button", "S", getMessage("skip"), skipRow));
}

function scrollToText() {
  rowText.scrollTop = 0;
  if (element.getBoundingClientRect().top < 0) element.parentElement.scrollIntoView();
}

/** Return the current name of a displayed class, also after a rename is undone, or undefined if it was removed. */
function resolveDisplayedName(name) {
  const undoneRename = lastUpdate.renames.findLast(([from, to]) => to === name && getClassNames().includes(from));
  return resolveClassName(name) ?? (newClassNames.includes(name) ? name : undoneRename?.[0]);
}

function suspendInput() {
  ignoreInputUntil = performance.now() + REACTION_TIME_MS;
}

function resetSelection(row) {
  // With up to nine classes, each keeps its digit. With more, the most probable come first.
  classOrder = getClassNames().length > DIGIT_SHORTCUT_COUNT ? (row?.topClasses ?? []) : [];
  selectedNames = [];
  newClassNames = [];
  hasChangedSelection = false;
  searchInput.value = "";
}

function handleStateChange(state, isPolled) {
  const row = store.currentRow;
  const signature = JSON.stringify([row, state.classes.map(({ name, description }) => [name, description])]);
  if (signature === lastUpdate?.signature) return; // rendering would remove the focus from a button
  const isNewRow = !lastUpdate || row?.key !== lastUpdate.row?.key;
  if (isNewRow) {
    if (isPolled && lastUpdate?.row) suspendInput();
    resetSelection(row);
  } else {
    const previousCount = classOrder.length;
    classOrder = removeDuplicates(classOrder.map(resolveDisplayedName).filter(Boolean));
    if (isPolled && classOrder.length < previousCount) suspendInput();
    selectedNames = removeDuplicates(selectedNames.map(resolveDisplayedName).filter(Boolean));
  }
  if (row && isMultiLabel() && !hasChangedSelection) selectedNames = getDefaultSelection();
  const freeButtonCount = Math.max(0, MAX_CLASS_BUTTONS - classOrder.length);
  const appendedNames = getClassNames().filter((name) => !classOrder.includes(name)).slice(0, freeButtonCount);
  classOrder = removeDuplicates([...classOrder, ...appendedNames, ...selectedNames]);
  lastUpdate = { row, renames: state.renames, signature };
  renderView();
  if (isNewRow) scrollToText();
}

function handleSearchKeyDown(event) {
  if (isComposing(event) || !["Enter", "Escape"].includes(event.key)) return;
  event.preventDefault();
  if (event.key === "Enter" && getSearchQuery()) selectClass(searchClasses(getSearchQuery())[0]);
  else closeSearch();
}

function getShortcutAction(key) {
  if (/^[1-9]$/.test(key)) return () => selectClass(classOrder[key - 1]);
  const actions = { 0: submitOtherLabel, enter: submitSelectionOrDefault, "/": () => searchInput.focus() };
  if (editedRowKey) actions.escape = returnToBrowseView;
  else actions.s = skipRow;
  return actions[key.toLowerCase()];
}

function handleKeyDown(event) {
  if (!store.currentRow || (event.key === "Enter" && event.target.matches("button, a"))) return;
  if (getSearchQuery()) {
    // A search result has the focus, and no digit shortcut is displayed.
    if (event.key === "Escape") closeSearch();
    return;
  }
  const action = getShortcutAction(event.key);
  if (!action) return;
  event.preventDefault();
  action();
}

function handleOpen() {
  renderView();
  scrollToText();
}

function handleClose() {
  searchInput.value = "";
  if (editedRowKey && !isSaving) showNextRow();
  editedRowKey = null;
}

// A click on a search result keeps the focus in the search input. Any other loss of focus ends the search.
classButtons.onmousedown = (event) => event.preventDefault();
classPicker.addEventListener("focusout", (event) => {
  const keepsFocus = classPicker.contains(event.relatedTarget) || document.activeElement === event.target;
  if (!searchInput.value || keepsFocus) return;
  searchInput.value = "";
  queueMicrotask(renderView);
});
addStateListener(handleStateChange); // also while another view is open, so that the selection tracks each rename

export const labelView = { element, onOpen: handleOpen, onClose: handleClose, onKeyDown: handleKeyDown };
