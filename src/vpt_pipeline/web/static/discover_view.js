// The Discover view: clusters of similar texts, to accept as classes, merge or drop. The user sees them as "groups".
import { fetchJson } from "./api.js";
import { clearError, createElement, createField, createForm, getMessage, setChildren, showError } from "./common.js";
import { formatEncodingProgress } from "./status_panel.js";
import {
  MAX_NAME_LENGTH, addStateListener, createLabelEvent, getClassNames, getOtherLabel, postEvent, store,
} from "./store.js";

const MIN_ENCODED_TEXTS = 500; // clusters of fewer texts do not represent a large table

const outOfScopeSelect = createElement("select.grow", { ariaLabel: getMessage("rowsToShow") },
  createElement("option", { value: false }, getMessage("amongUnlabelled")),
  createElement("option", { value: true }, getMessage("amongOutOfScope")));
const clusterCountInput = createField("input", getMessage("clusterCount"), { type: "number", min: 2, max: 200 });
const findButton = createElement("button.primary", {}, getMessage("findClusters"));
const clusterList = createElement("ul.list", { id: "clusters" });
const classDatalist = createElement("datalist", { id: "class-options" });
const acceptedClusters = new Map(); // from the function that expands a cluster to the undo depth after its event
let isClusteringRequested = false; // clustering starts once enough texts are encoded
let hasClustered = false;

async function loadClusters() {
  isClusteringRequested = false;
  hasClustered = true;
  findButton.disabled = true;
  acceptedClusters.clear();
  clearError();
  setChildren(clusterList, createElement("li.empty-state", { role: "status" }, getMessage("inProgress")));
  const query = { out_of_scope: outOfScopeSelect.value };
  if (clusterCountInput.value) query.cluster_count = clusterCountInput.value;
  try {
    const { clusters, textCount } = await fetchJson("clusters", query, {});
    setChildren(clusterList, clusters.map((cluster) => createClusterItem(cluster, textCount)));
  } catch (error) {
    setChildren(clusterList);
    showError(error.message);
  }
  findButton.disabled = false;
}

function createClusterItem(cluster, textCount) {
  const nameInput = createField("input.grow", getMessage("className"), {
    value: cluster.name, maxLength: MAX_NAME_LENGTH, oninput: renderAcceptButton,
  });
  nameInput.setAttribute("list", classDatalist.id);
  const acceptButton = createElement("button.primary");
  const dropButton = createElement("button", { type: "button", onclick: () => collapseCluster("clusterDropped") },
    getMessage("dropCluster"));
  const checkboxes = cluster.rows.map(() => createElement("input", { type: "checkbox", checked: true }));
  const form = createForm("form.flex-row", acceptCluster, nameInput, acceptButton, dropButton);
  const item = createElement("li.stack.compact");
  const getName = () => nameInput.value.trim();

  function renderAcceptButton() {
    acceptButton.textContent = getMessage(getClassNames().includes(getName()) ? "mergeCluster" : "acceptCluster");
  }

  function expandCluster() {
    const summary = [getMessage("clusterSize", cluster.size, textCount), ...cluster.keywords].join(" · ");
    const examples = cluster.rows.map((row, index) =>
      createElement("label.flex-nowrap", {}, checkboxes[index], createElement("span.line-clamp", {}, row.text)));
    renderAcceptButton();
    setChildren(item, form, createElement("p.muted", {}, summary), examples);
  }

  /** Replace the cluster by a line as high as its form, so that no other button moves under the pointer. */
  function collapseCluster(messageId) {
    setChildren(item, createElement("p.flex-row.muted.control-row", {}, getMessage(messageId, getName())));
  }

  async function acceptCluster() {
    const name = getName();
    if (!name) return showError(getMessage("nameRequired"));
    const rowLabelPairs = cluster.rows.filter((_, index) => checkboxes[index].checked).map((row) => [row, name]);
    const newClassNames = name === getOtherLabel() ? [] : [name];
    collapseCluster("inProgress");
    if (!(await postEvent(() => createLabelEvent(rowLabelPairs, newClassNames)))) return expandCluster();
    collapseCluster("clusterAccepted");
    acceptedClusters.set(expandCluster, store.state.undoDepth);
  }

  expandCluster();
  return item;
}

function expandUndoneClusters({ undoDepth }) {
  for (const [expandCluster, acceptedDepth] of acceptedClusters) {
    if (undoDepth >= acceptedDepth) continue;
    acceptedClusters.delete(expandCluster);
    expandCluster();
  }
}

function handleStateChange(state) {
  const names = getClassNames();
  if (names.join("|") !== [...classDatalist.options].map((option) => option.value).join("|")) {
    setChildren(classDatalist, names.map((value) => createElement("option", { value })));
  }
  if (!isClusteringRequested) return;
  if (state.encodedCount >= Math.min(MIN_ENCODED_TEXTS, state.poolSize)) loadClusters();
  else setChildren(clusterList, createElement("li.empty-state", {}, formatEncodingProgress(state)));
}

function requestClustering() {
  const { min, max } = clusterCountInput;
  if (!clusterCountInput.checkValidity()) return showError(getMessage("clusterCountRange", min, max));
  isClusteringRequested = true;
  handleStateChange(store.state);
}

function handleOpen() {
  if (!hasClustered && !store.state.classes.length) requestClustering();
}

addStateListener(expandUndoneClusters);

const element = createElement("div.stack", {},
  createElement("p.muted", {}, getMessage("discoverHelp")),
  createForm("form.flex-row", requestClustering, outOfScopeSelect, clusterCountInput, findButton),
  clusterList,
  classDatalist);

export const discoverView = { element, onOpen: handleOpen, onStateChange: handleStateChange };
