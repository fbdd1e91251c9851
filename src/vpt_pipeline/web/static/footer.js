// The footer of the labelling page: errors, a summary of the last event, and the undo button.
// Its position is fixed, so a new message never moves the page's buttons.
import { createElement, errorBox, getMessage } from "./common.js";
import { addStateListener, formatLabel, undoLastEvent } from "./store.js";

const summaryLine = createElement("p.grow", { id: "event-summary", role: "status" });
const undoButton = createElement("button", { onclick: undoLastEvent, disabled: true },
  createElement("kbd", {}, "Z"), getMessage("undo"));
let summaryVersion = null;

function formatEvent({ kind, name, newName, number, label, rowCount }) {
  if (label) return getMessage("eventLabelRow", String(number), formatLabel(label));
  const formatters = {
    label: () => getMessage("eventLabelRows", rowCount),
    bulk: () => getMessage("eventBulk", rowCount),
    skip: () => getMessage("eventSkip", String(number ?? "?")),
    add: () => getMessage("eventAdd", name),
    describe: () => getMessage("eventDescribe", name),
    rename: () => getMessage("eventRename", name, newName),
    merge: () => getMessage("eventMerge", name, newName),
    remove: () => getMessage("eventRemove", name),
  };
  return formatters[kind]();
}

function renderFooter({ eventSummary, version, undoDepth }) {
  undoButton.disabled = !undoDepth;
  if (eventSummary) {
    const { isUndo, staleRowCount } = eventSummary;
    const staleRowNote = staleRowCount ? getMessage("staleRows", staleRowCount) : "";
    summaryLine.textContent = getMessage(isUndo ? "undone" : "saved", formatEvent(eventSummary)) + staleRowNote;
    summaryVersion = version;
  } else if (version !== summaryVersion) {
    summaryLine.textContent = ""; // an event from another browser tab may have invalidated it
  }
}

addStateListener(renderFooter);

export const footer = createElement("footer", {},
  errorBox, createElement("div.flex-nowrap", {}, summaryLine, undoButton));
