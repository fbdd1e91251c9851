// The Classes view: add, rename, merge, describe and remove classes.
import { fetchJson } from "./api.js";
import { createElement, createField, createForm, getMessage, isComposing, setChildren, showError } from "./common.js";
import { MAX_NAME_LENGTH, postEvent, resolveClassName, store } from "./store.js";

const MAX_DESCRIPTION_LENGTH = 1000;
const MAX_LISTED_CLASSES = 100;
const MIN_CLASSES_FOR_FILTER = 10;

const nameInput = createField("input.grow", getMessage("className"), { maxLength: MAX_NAME_LENGTH });
const descriptionInput = createField("input.grow", getMessage("classDescription"), {
  maxLength: MAX_DESCRIPTION_LENGTH,
});
const filterInput = createField("input", getMessage("filterClasses"), { type: "search", oninput: renderClassList });
const classList = createElement("ul.list", { id: "classes" });
let renderedVersion = null;

function setFormValues(name, description) {
  nameInput.value = name;
  descriptionInput.value = description;
}

async function addClass() {
  const name = nameInput.value;
  const description = descriptionInput.value;
  if (!name.trim()) return showError(getMessage("nameRequired"));
  setFormValues("", ""); // before the request, so that the user can type the next class while it is pending
  nameInput.focus();
  const isAdded = await postEvent(() => ({ do: "describe", name, description, is_new: true }));
  if (!isAdded && !nameInput.value) setFormValues(name, description);
}

/** Create an input that calls `saveValue` after an edit. Escape, or a falsy result, restores the saved value. */
function createInlineEditor(messageId, value, maxLength, saveValue) {
  const input = createField("input.grow", getMessage(messageId), { defaultValue: value, maxLength });
  input.onchange = async () => {
    const editedValue = input.value;
    if (await saveValue(editedValue.trim())) input.defaultValue = editedValue;
    else input.value = input.defaultValue;
  };
  input.onkeydown = (event) => {
    if (event.key === "Escape" && !isComposing(event)) input.value = input.defaultValue;
  };
  return input;
}

function createRowCounts(rowCount, bulkRowCount) {
  return createElement("span.muted.action-column", {},
    createElement("p", {}, getMessage("labelledCount", rowCount)),
    bulkRowCount > 0 && createElement("p", {}, getMessage("bulkCount", bulkRowCount)));
}

function createClassItem({ name, description, rowCount, bulkRowCount }) {
  const getCurrentName = () => resolveClassName(name) ?? name;
  const postClassEvent = (event) => postEvent(() => ({ ...event, name: getCurrentName() }));
  const describeClass = (newDescription) => postClassEvent({ do: "describe", description: newDescription });

  async function renameClass(newName) {
    if (!newName) return showError(getMessage("nameRequired"));
    if (newName === getCurrentName()) return false;
    // The server decides which names are equal, and knows the classes that another browser tab has just added.
    const target = await fetchJson("class", { name: newName }).catch((error) => showError(error.message));
    if (!target) return false;
    const isMerge = target.exists && target.name !== getCurrentName();
    if (isMerge && !confirm(getMessage("confirmMerge", getCurrentName(), target.name))) return false;
    if (!(await postClassEvent({ do: "rename", to: newName }))) return false;
    name = getCurrentName(); // another class may take the old name next
    if (isMerge) renderClassList();
    return true;
  }

  async function removeClass() {
    if (await postClassEvent({ do: "remove" })) renderClassList();
  }

  return createElement("li.flex-row", {},
    createInlineEditor("className", name, MAX_NAME_LENGTH, renameClass),
    createInlineEditor("classDescription", description, MAX_DESCRIPTION_LENGTH, describeClass),
    rowCount || bulkRowCount
      ? createRowCounts(rowCount, bulkRowCount)
      : createElement("button.action-column", { onclick: removeClass }, getMessage("remove")));
}

function renderClassList() {
  const { classes, version, task } = store.state;
  const matches = classes.filter(({ name }) => name.toLowerCase().includes(filterInput.value.toLowerCase()));
  const hiddenCount = matches.length - MAX_LISTED_CLASSES;
  renderedVersion = version;
  nameInput.placeholder = getMessage(task.levels ? "hierarchicalName" : "className");
  filterInput.hidden = classes.length < MIN_CLASSES_FOR_FILTER && !filterInput.value;
  setChildren(classList,
    matches.slice(0, MAX_LISTED_CLASSES).map(createClassItem),
    hiddenCount > 0 && createElement("li.muted", {}, getMessage("moreClasses", hiddenCount)));
}

function handleStateChange(state) {
  if (state.version !== renderedVersion && !classList.contains(document.activeElement)) renderClassList();
}

const element = createElement("div.stack", {},
  createForm("form.flex-row", addClass,
    nameInput, descriptionInput, createElement("button.primary.action-column", {}, getMessage("add"))),
  createElement("p.muted", {}, getMessage("classHelp")),
  filterInput,
  classList);

export const classesView = { element, onOpen: renderClassList, onStateChange: handleStateChange };
