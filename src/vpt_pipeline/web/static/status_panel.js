// Notices about the table, and the side panel: progress, accuracy and the two exports.
import { fetchResponse } from "./api.js";
import { browseRows } from "./browse_view.js";
import { createElement, formatError, formatPercent, getMessage, setChildren, showError } from "./common.js";
import { addStateListener, isMultiLabel, postExport, store } from "./store.js";

const OBJECT_URL_LIFETIME_MS = 60_000;

const progressSection = createElement("section.stack.compact", { id: "progress" });
const accuracySection = createElement("section.stack.compact", { id: "accuracy" });
const randomOnlyCheckbox = createElement("input", {
  type: "checkbox", onchange: () => (store.isRandomOnly = randomOnlyCheckbox.checked),
});
const exportHint = createElement("p.muted", { id: "export-hint" });
const dismissedNoticeIds = new Set();
let renderedNoticeSignature = null;

export const noticeList = createElement("ul.stack.compact.notices", { id: "notices" });

function dismissNotice(messageId) {
  dismissedNoticeIds.add(messageId);
  renderNotices(store.state);
}

function createNoticeItem([messageId, value]) {
  const button = messageId === "conflictNotice"
    ? createElement("button", { onclick: () => browseRows("conflict") }, getMessage("review"))
    : createElement("button", { onclick: () => dismissNotice(messageId) }, getMessage("dismiss"));
  return createElement("li.flex-nowrap", {}, createElement("p.grow", {}, getMessage(messageId, value)), button);
}

function renderNotices({ hasHeader, firstText, orphanedLabelCount, conflictCount }) {
  const notices = [
    !hasHeader && ["noHeaderNotice", firstText],
    orphanedLabelCount > 0 && ["orphanedLabelNotice", orphanedLabelCount],
    conflictCount > 0 && ["conflictNotice", conflictCount],
  ].filter((notice) => notice && !dismissedNoticeIds.has(notice[0]));
  const signature = JSON.stringify(notices);
  if (signature === renderedNoticeSignature) return;
  renderedNoticeSignature = signature;
  noticeList.hidden = !notices.length;
  setChildren(noticeList, notices.map(createNoticeItem));
}

export const formatEncodingProgress = ({ encodedCount, poolSize }) =>
  encodedCount ? getMessage("encodingProgress", encodedCount, poolSize) : getMessage("loadingModel");

function renderProgress(state) {
  const { labelledCount, textCount, bulkCount, encodedCount, poolSize, backgroundErrors } = state;
  const isEncoding = encodedCount < poolSize && !backgroundErrors.length;
  setChildren(progressSection,
    createElement("h2", {}, getMessage("progressHeading")),
    createElement("p", {},
      createElement("span.text-large", {}, labelledCount.toLocaleString()),
      " ",
      createElement("span.muted", {}, getMessage("totalTextCount", textCount))),
    bulkCount > 0 && createElement("p.muted", { id: "bulk-count" }, getMessage("bulkProgress", bulkCount)),
    isEncoding && createElement("progress", { max: poolSize, value: encodedCount }),
    isEncoding && createElement("p.muted", {}, formatEncodingProgress(state)),
    backgroundErrors.map((error) => createElement("p.alert", {}, formatError(error, "modelFailed"))));
}

function createEstimateElements({ accuracy, interval, rowCount, majorityAccuracy, isRandomSample }) {
  const intervalId = isRandomSample ? "confidenceInterval" : "confidenceIntervalIfRandom";
  return [
    createElement("p.text-large", {}, formatPercent(accuracy)),
    createElement("p.muted", {}, getMessage(intervalId, ...interval.map(formatPercent), rowCount)),
    createElement("p", { id: "majority-baseline" }, getMessage("majorityBaseline", formatPercent(majorityAccuracy))),
  ];
}

const formatChurn = ({ hasConverged, labelCount, changedFraction }) =>
  getMessage(hasConverged ? "converged" : "notConverged", labelCount, formatPercent(changedFraction));

function renderAccuracy({ accuracyEstimate: estimate, churn }) {
  setChildren(accuracySection,
    createElement("h2", {}, getMessage("accuracyHeading")),
    estimate ? createEstimateElements(estimate) : createElement("p.muted", {}, getMessage("noAccuracyEstimate")),
    churn && createElement("p", {}, formatChurn(churn)));
}

function getExportHintId({ backgroundErrors, isModelCurrent }) {
  if (backgroundErrors.length) return "exportBlockedByError";
  if (!isModelCurrent) return "exportNeedsModel";
  return isMultiLabel() ? "exportNeedsLabels" : "exportNeedsClasses";
}

function renderExportHint(state) {
  exportHint.hidden = state.hasModel;
  exportHint.textContent = getMessage(getExportHintId(state));
}

/** Download the filled table through a blob, because a plain link cannot send the token in a header. */
async function downloadTable(fileName) {
  const response = await fetchResponse("filled-table");
  const objectUrl = URL.createObjectURL(await response.blob());
  createElement("a", { href: objectUrl, download: fileName }).click();
  setTimeout(URL.revokeObjectURL, OBJECT_URL_LIFETIME_MS, objectUrl);
}

function formatExportStatus({ isRunning, path, error, version }) {
  const isOutdated = version !== store.state.version;
  if (isRunning) return getMessage("inProgress");
  if (path) return getMessage(isOutdated ? "exportOutdated" : "exportSaved", path);
  return error && !isOutdated ? formatError(error, "exportFailed") : "";
}

/** Create an export's button and status line. The optional `downloadFile` is called when this tab's export ends. */
function createExportControl(artifact, downloadFile) {
  const caption = getMessage(`export_${artifact}`);
  const button = createElement("button", { disabled: true, onclick: startExport }, caption);
  const statusLine = createElement("p.muted", { role: "status" });
  let isAwaitingResult = false;

  async function startExport() {
    isAwaitingResult = await postExport(artifact);
    renderStatus(store.state);
  }

  function renderStatus(state) {
    const status = state.exports[artifact] ?? {};
    const message = formatExportStatus(status);
    button.disabled = status.isRunning || !state.hasModel;
    if (statusLine.textContent !== message) statusLine.textContent = message;
    if (isAwaitingResult && status.path) downloadFile?.(status.fileName).catch((error) => showError(error.message));
    isAwaitingResult &&= status.isRunning;
  }

  addStateListener(renderStatus);
  return createElement("div.stack.compact", {}, button, statusLine);
}

for (const listener of [renderNotices, renderProgress, renderAccuracy, renderExportHint]) addStateListener(listener);

export const statusPanel = createElement("aside.card.stack", {},
  progressSection,
  accuracySection,
  createElement("label.flex-nowrap.muted", {}, randomOnlyCheckbox, getMessage("randomOnly")),
  createExportControl("table", downloadTable),
  createExportControl("model"),
  exportHint);
