// The labelling page's copy of the server's state, and the queue that sends its requests in order.
import { fetchJson } from "./api.js";
import { clearError, formatList, getMessage, showError } from "./common.js";

export const MAX_NAME_LENGTH = 100;
const POLL_INTERVAL_MS = 1000;

const stateListeners = [];
let requestQueue = Promise.resolve();
let pendingRequestCount = 0;
let requestGeneration = 0; // incremented by each queued request, to discard the response to an earlier poll

export const store = {
  state: null,
  currentRow: null, // the row in the Label view; a refit never replaces it
  isRandomOnly: false,
};

/** Call `listener(state, isPolled)` on each new state. `isPolled` is false if an action in this tab caused it. */
export const addStateListener = (listener) => stateListeners.push(listener);
export const getClassNames = () => store.state.classes.map(({ name }) => name);
export const getOtherLabel = () => store.state.task.other;
export const isMultiLabel = () => store.state.task.multi_label;
export const splitLabel = (label) => (isMultiLabel() ? label.split("|") : [label]);
export const formatLabel = (label) =>
  label === getOtherLabel() ? getMessage("noneOfThese") : formatList(splitLabel(label));

/** Return the current name of a class after any renames, or undefined if it was removed. */
export function resolveClassName(name) {
  const validNames = [...getClassNames(), getOtherLabel()];
  return [name, new Map(store.state.renames).get(name)].find((candidate) => validNames.includes(candidate));
}

function setState(state, { isPolled, keepsRow }) {
  const previousRow = store.currentRow;
  store.state = state;
  store.currentRow = state.nextRow;
  if (keepsRow && previousRow && previousRow.key === state.nextRow?.key) {
    store.currentRow = { ...state.nextRow, isRandom: previousRow.isRandom };
    // Keep the displayed prediction, or Enter could accept one that changed just before the key press.
    const names = previousRow.prediction && splitLabel(previousRow.prediction).map(resolveClassName);
    if (names?.every(Boolean)) {
      store.currentRow.prediction = [...new Set(names)].join("|");
      store.currentRow.confidence = previousRow.confidence;
    }
  }
  for (const listener of stateListeners) listener(state, isPolled);
}

const getNextRowQuery = () => ({ random_only: store.isRandomOnly });
const getCurrentRowQuery = () => ({ ...getNextRowQuery(), ...(store.currentRow && { row_key: store.currentRow.key }) });

/** Return whether `state` gives `row` a different label, other than by renaming a class. */
function isRelabelled(row, { nextRow, renames }) {
  if (!row || nextRow?.key !== row.key) return false;
  const newNames = new Map(renames);
  const normalizeLabel = (label) => label && splitLabel(label).map((name) => newNames.get(name) ?? name).sort().join();
  return normalizeLabel(nextRow.label) !== normalizeLabel(row.label) || nextRow.isBulk !== row.isBulk;
}

/** Fetch the state with the current row, or with the next row if an event has changed the current row's label. */
async function fetchState(path, body) {
  const { currentRow } = store;
  const nextRowQuery = getNextRowQuery();
  const state = await fetchJson(path, getCurrentRowQuery(), body);
  return isRelabelled(currentRow, state) ? { ...state, ...(await fetchJson("state", nextRowQuery)) } : state;
}

/** Call `requestState(hasPreviousFailed)` after every earlier request. Resolve to whether it succeeded. */
function enqueueRequest(requestState, { keepsRow }) {
  clearError();
  const hasPredecessor = pendingRequestCount > 0;
  pendingRequestCount += 1;
  requestGeneration += 1;
  requestQueue = requestQueue.then(async (hasPreviousSucceeded) => {
    try {
      setState(await requestState(hasPredecessor && !hasPreviousSucceeded), { isPolled: false, keepsRow });
      return true;
    } catch (error) {
      showError(error.message);
      return false;
    } finally {
      pendingRequestCount -= 1;
    }
  });
  return requestQueue;
}

/** Queue an event and keep the current row. `createEvent` is called at send time, so it sees earlier changes. */
export const postEvent = (createEvent) => enqueueRequest(() => fetchState("events", createEvent()), { keepsRow: true });

/** Queue an event that labels or skips the current row, and show the next row. */
export const postRowEvent = (createEvent) =>
  enqueueRequest(() => fetchJson("events", getNextRowQuery(), createEvent()), { keepsRow: false });

export const postExport = (artifact) => enqueueRequest(() => fetchState(`exports/${artifact}`, {}), { keepsRow: true });
export const showRow = (key) => enqueueRequest(() => fetchJson("state", { row_key: key }), { keepsRow: false });
export const showNextRow = () => enqueueRequest(() => fetchJson("state", getNextRowQuery()), { keepsRow: false });

/** Queue an undo. If the undone event concerned a single row, the server returns that row. */
export function undoLastEvent() {
  return enqueueRequest((hasPreviousFailed) => {
    if (hasPreviousFailed) throw new Error(getMessage("undoCancelled")); // it would undo an older event
    return fetchJson("events", getCurrentRowQuery(), { do: "undo" });
  }, { keepsRow: true });
}

/** Return a label event for [displayed row, new label] pairs. Only `newClassNames` are added as classes. */
export function createLabelEvent(rowLabelPairs, newClassNames = []) {
  const resolveName = (name) => (newClassNames.includes(name) ? name : (resolveClassName(name) ?? name));
  const resolveLabel = (label) => splitLabel(label).map(resolveName).join("|");
  return {
    do: "label",
    rows: Object.fromEntries(rowLabelPairs.map(([row, label]) => [row.key, resolveLabel(label)])),
    displayed_labels: Object.fromEntries(rowLabelPairs.map(([row]) => [row.key, row.label ?? ""])),
    classes: Object.fromEntries(newClassNames.map((name) => [name, ""])),
  };
}

/** Fetch the state every POLL_INTERVAL_MS, except while a queued request is pending. */
export async function pollState(hasPreviousFailed = false) {
  const startGeneration = requestGeneration;
  let hasFailed = hasPreviousFailed;
  try {
    const state = !pendingRequestCount && (await fetchState("state"));
    if (state && requestGeneration === startGeneration) {
      if (hasPreviousFailed) clearError();
      hasFailed = false;
      setState(state, { isPolled: true, keepsRow: true });
    }
  } catch (error) {
    hasFailed = true;
    showError(error.message);
  }
  setTimeout(pollState, POLL_INTERVAL_MS, hasFailed);
}
