// The Browse view: search rows, label or accept many at once, and review conflicts and possible label errors.
import { fetchJson } from "./api.js";
import { createElement, createField, formatPercent, getMessage, setChildren, showError } from "./common.js";
import { editRow, formatConflicts } from "./label_view.js";
import {
  createLabelEvent, formatLabel, getClassNames, getOtherLabel, postEvent, resolveClassName, store,
} from "./store.js";

const PAGE_SIZE = 50;
const ROW_KINDS = ["predicted", "labelled", "bulk", "label_issue", "conflict", "out_of_scope", "skipped", "all"];
const SORTABLE_KINDS = ["predicted", "bulk", "out_of_scope"];
const LABELLED_KINDS = ["labelled", "bulk", "label_issue", "conflict"];
const ROW_ORDERS = ["most_confident", "least_confident", "table"];

const createOption = (value, caption) => createElement("option", { value }, caption);
const createFilter = (messageId, options) =>
  createElement("select.grow", { ariaLabel: getMessage(messageId), onchange: loadFirstPage }, options);

const kindFilter = createFilter("rowsToShow", ROW_KINDS.map((kind) => createOption(kind, getMessage(`kind_${kind}`))));
const orderSelect = createFilter("sortOrder",
  ROW_ORDERS.map((order) => createOption(order, getMessage(`order_${order}`))));
const classFilter = createFilter("classes");
const searchInput = createField("input.grow", getMessage("searchTexts"), { type: "search", oninput: loadFirstPage });

const selectAllCheckbox = createElement("input", {
  type: "checkbox", onchange: () => setRowsSelected(page.rows, selectAllCheckbox.checked),
});
const acceptButton = createElement("button.primary", {
  onclick: () => labelSelectedRows(getAcceptablePrediction, { source: "bulk" }),
});
const keepButton = createElement("button", { onclick: () => labelSelectedRows((row) => row.label) });
const targetClassSelect = createElement("select.grow", { ariaLabel: getMessage("labelAs"), onchange: renderToolbar });
const applyButton = createElement("button", { onclick: () => labelSelectedRows(() => targetClassSelect.value) });
const toolbar = createElement("div.flex-row.toolbar", { id: "toolbar" },
  createElement("label.flex-nowrap", {}, selectAllCheckbox, getMessage("selectPage")),
  acceptButton,
  keepButton,
  createElement("div.flex-nowrap.target-class", {}, targetClassSelect, applyButton));
const rowList = createElement("ul.list", { id: "rows" }, createElement("li.empty-state", {}, getMessage("loading")));
const pagination = createElement("div.flex-row");
const element = createElement("div.stack", {},
  createElement("div.flex-row", {}, kindFilter, orderSelect, classFilter, searchInput), toolbar, rowList, pagination);

let page = { rows: [], totalCount: 0, offset: 0 };
let selectedRows = new Set();
let latestRequestId = 0; // responses to earlier requests are discarded
let loadedVersion = null;
let savedScrollY = 0;
let wasModelCurrent = true;

const getDisplayedPrediction = (row) => !row.isBulk && row.prediction;
const getRowSignature = (row) => JSON.stringify([row.key, row.label, getDisplayedPrediction(row)]);
/** Return the row's prediction only if it has no label, because a bulk accept never replaces a human label. */
const getAcceptablePrediction = (row) => !row.label && row.prediction;

async function loadPage(offset = page.offset) {
  latestRequestId += 1;
  const requestId = latestRequestId;
  loadedVersion = store.state.version;
  orderSelect.hidden = !SORTABLE_KINDS.includes(kindFilter.value);
  const query = { kind: kindFilter.value, class_name: classFilter.value, search: searchInput.value, offset };
  if (!orderSelect.hidden) query.order = orderSelect.value;
  try {
    const result = await fetchJson("rows", query);
    if (requestId !== latestRequestId) return;
    if (offset && !result.rows.length) {
      const lastPageIndex = Math.max(0, Math.ceil(result.totalCount / PAGE_SIZE) - 1);
      return loadPage(lastPageIndex * PAGE_SIZE);
    }
    // A row stays selected only while it displays the same label and prediction.
    const selectedSignatures = new Set([...selectedRows].map(getRowSignature));
    selectedRows = new Set(result.rows.filter((row) => selectedSignatures.has(getRowSignature(row))));
    page = { ...result, offset };
    renderPage();
  } catch (error) {
    showError(error.message);
  }
}

function loadFirstPage() {
  setRowsSelected(page.rows, false);
  loadPage(0);
}

async function navigateToPage(offset) {
  setRowsSelected(page.rows, false);
  await loadPage(offset);
  element.parentElement?.scrollIntoView();
}

/** Open the Browse view on all rows of `kind`, which is one of ROW_KINDS. */
export function browseRows(kind) {
  kindFilter.value = kind;
  classFilter.value = "";
  searchInput.value = "";
  page.offset = 0;
  savedScrollY = 0;
  if (element.isConnected) loadFirstPage();
  location.hash = "browse";
}

async function labelSelectedRows(getLabel, extraEventFields = {}) {
  const rows = [...selectedRows];
  const rowLabelPairs = rows.filter(getLabel).map((row) => [row, getLabel(row)]);
  setRowsSelected(rows, false); // so that a second click sends nothing
  const isSaved = await postEvent(() => ({ ...createLabelEvent(rowLabelPairs), ...extraEventFields }));
  if (isSaved) return;
  setRowsSelected(rows.filter((row) => page.rows.includes(row)), true);
  loadPage();
}

function setRowsSelected(rows, isSelected) {
  for (const row of rows) {
    if (isSelected) selectedRows.add(row);
    else selectedRows.delete(row);
  }
  for (const [index, checkbox] of rowList.querySelectorAll("input").entries()) {
    checkbox.checked = selectedRows.has(page.rows[index]);
  }
  renderToolbar();
}

function renderToolbar() {
  const selectedCount = selectedRows.size;
  const predictionCount = [...selectedRows].filter(getAcceptablePrediction).length;
  selectAllCheckbox.checked = selectedCount > 0 && selectedCount === page.rows.length;
  acceptButton.disabled = !predictionCount;
  acceptButton.hidden = LABELLED_KINDS.includes(page.kind);
  acceptButton.textContent = getMessage("acceptPredictions", predictionCount);
  keepButton.disabled = !selectedCount;
  keepButton.hidden = page.kind !== "label_issue";
  keepButton.textContent = getMessage("keepLabels", selectedCount);
  applyButton.disabled = !selectedCount || !targetClassSelect.value;
  applyButton.textContent = getMessage("applyLabel", selectedCount);
}

function createLabelTag(row) {
  if (row.conflicts) return createElement("span.conflict", {}, formatConflicts(row));
  if (!row.label) return null;
  if (row.isBulk) return createElement("span.tag.bulk", {}, getMessage("acceptedInBulkAs", formatLabel(row.label)));
  return createElement("span.tag", {}, formatLabel(row.label));
}

function createPredictionTag(row) {
  if (!getDisplayedPrediction(row)) return null;
  const label = formatLabel(row.prediction);
  return createElement("span.tag.prediction", {}, row.confidence ? `${label} ${formatPercent(row.confidence)}` : label);
}

function createRowItem(row) {
  const checkbox = createElement("input", {
    type: "checkbox", checked: selectedRows.has(row), onchange: () => setRowsSelected([row], checkbox.checked),
  });
  const content = createElement("span.stack.compact", {},
    createElement("span.line-clamp", {}, row.text),
    createElement("span.flex-row.muted", {},
      getMessage("rowNumber", String(row.number)), createLabelTag(row), createPredictionTag(row)));
  return createElement("li.flex-nowrap", {},
    createElement("label.flex-nowrap.grow", {}, checkbox, content),
    createElement("button", { onclick: () => editRow(row.key) }, getMessage("edit")));
}

function createPageButton(messageId, offset) {
  const properties = { disabled: offset < 0 || offset >= page.totalCount, onclick: () => navigateToPage(offset) };
  return createElement("button.allow-double-click", properties, getMessage(messageId));
}

function renderPage() {
  const { rows, totalCount, offset } = page;
  renderToolbar();
  if (rows.length) setChildren(rowList, rows.map(createRowItem));
  else setChildren(rowList, createElement("li.empty-state", {}, getMessage("noRows")));
  setChildren(pagination, totalCount > 0 && [
    createElement("span.muted.grow", {}, getMessage("pageRange", offset + 1, offset + rows.length, totalCount)),
    createPageButton("previousPage", offset - PAGE_SIZE),
    createPageButton("nextPage", offset + PAGE_SIZE),
  ]);
}

function renderClassOptions(select, placeholderId) {
  const names = [...getClassNames(), getOtherLabel()];
  const renderedValues = [...select.options].map((option) => option.value);
  if (JSON.stringify(["", ...names]) === JSON.stringify(renderedValues)) return;
  const selectedName = resolveClassName(select.value) ?? "";
  const classOptions = names.map((name) => createOption(name, formatLabel(name)));
  setChildren(select, createOption("", getMessage(placeholderId)), classOptions);
  select.value = selectedName;
}

/** Reload after an event from this browser tab. A poll reloads only an empty list, so rows never move unprompted. */
function handleStateChange(state, isPolled) {
  renderClassOptions(classFilter, "allClasses");
  renderClassOptions(targetClassSelect, "labelAs");
  renderToolbar();
  const hasNewModel = state.isModelCurrent && !wasModelCurrent;
  wasModelCurrent = state.isModelCurrent;
  const needsReload = isPolled ? hasNewModel && !page.rows.length : state.version !== loadedVersion;
  if (needsReload) loadPage();
}

function handleOpen() {
  if (!store.state.hasModel && kindFilter.value === "predicted") kindFilter.value = "all";
  loadedVersion = null;
  scrollTo(0, savedScrollY);
}

function handleClose() {
  savedScrollY = scrollY;
}

export const browseView = { element, onOpen: handleOpen, onClose: handleClose, onStateChange: handleStateChange };
