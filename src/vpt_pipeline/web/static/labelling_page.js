// Entry point of the page of `vpt label`: its layout, the tabs that switch views, and global input handling.
import { browseView } from "./browse_view.js";
import { classesView } from "./classes_view.js";
import { createElement, createHeader, getMessage, isComposing, setChildren } from "./common.js";
import { discoverView } from "./discover_view.js";
import { footer } from "./footer.js";
import { labelView } from "./label_view.js";
import { noticeList, statusPanel } from "./status_panel.js";
import { addStateListener, pollState, store, undoLastEvent } from "./store.js";

// A view has an `element`, and optionally `onOpen`, `onClose`, `onStateChange` and `onKeyDown`.
const VIEWS = { label: labelView, browse: browseView, classes: classesView, discover: discoverView };

const titleElement = createElement("h1");
const viewContainer = createElement("main.card", {},
  createElement("p.empty-state", { role: "status" }, getMessage("loading")));
const tabButtons = Object.keys(VIEWS).map((name) =>
  createElement("button", { name, onclick: () => openView(name) }, getMessage(name)));
let activeView = null;

function openView(name) {
  document.activeElement.blur(); // so that Enter accepts a prediction, and does not click the tab button again
  location.hash = name;
}

function renderActiveView() {
  if (!store.state) return;
  const requestedName = location.hash.slice(1);
  const name = Object.hasOwn(VIEWS, requestedName) ? requestedName : "label";
  for (const button of tabButtons) button.ariaCurrent = String(button.name === name);
  activeView?.onClose?.();
  activeView = VIEWS[name];
  setChildren(viewContainer, activeView.element);
  activeView.onOpen?.();
  activeView.onStateChange?.(store.state, false);
}

function handleKeyDown(event) {
  if (!activeView || isComposing(event) || event.ctrlKey || event.metaKey || event.altKey) return;
  // Auto-repeat would label rows that the user has not read, also through a focused button or form.
  if (event.repeat && event.key === "Enter") return event.preventDefault();
  if (event.target.matches("select, input:not([type=checkbox])") || event.repeat) return;
  if (event.key.toLowerCase() === "z") undoLastEvent();
  else activeView.onKeyDown?.(event);
}

/** Cancel the second click of a double click, which would activate whichever button has replaced the first. */
function ignoreDoubleClick(event) {
  if (event.detail < 2 || !event.target.closest("button:not(.allow-double-click)")) return;
  event.preventDefault();
  event.stopPropagation();
}

addStateListener((state, isPolled) => {
  document.title = state.tableName;
  titleElement.textContent = state.tableName;
  if (activeView) activeView.onStateChange?.(state, isPolled);
  else renderActiveView();
});
addEventListener("hashchange", renderActiveView);
addEventListener("keydown", handleKeyDown);
addEventListener("click", ignoreDoubleClick, { capture: true });
setChildren(document.body,
  createHeader(titleElement),
  createElement("nav", {}, tabButtons),
  noticeList,
  createElement("div.columns", {}, viewContainer, statusPanel),
  footer);
pollState();
