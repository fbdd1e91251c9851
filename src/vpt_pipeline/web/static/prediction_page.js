// Entry point of the page of `vpt serve`, which classifies one text and explains the prediction.
import {
  clearError, createElement, createField, createForm, createHeader, errorBox, formatPercent, getMessage, isComposing,
  sendRequest, setChildren, showError,
} from "./common.js";

const STATUS_MESSAGES = {
  400: "invalidText",
  408: "requestTimeout",
  413: "textTooLong",
  422: "invalidText",
  503: "serverBusy",
};

const textInput = createField("textarea", getMessage("textPlaceholder"), {
  rows: 4, autofocus: true, oninput: clearResult, onkeydown: handleKeyDown,
});
const resultCard = createElement("div.card.stack", { id: "result", role: "status", hidden: true });
const classDetails = createElement("details.muted");
let classNames = [];
let resultGeneration = 0; // incremented when the result is cleared, to discard responses for an earlier text

const splitLabel = (label) => (classNames.includes(label) ? [label] : label.split("|"));
const createTagList = (captions) =>
  createElement("ul.flex-row", {}, captions.map((caption) => createElement("li.tag", {}, caption)));

async function fetchJson(path, body) {
  const response = await sendRequest(path, { body, statusMessages: STATUS_MESSAGES });
  return response.json();
}

function clearResult() {
  resultGeneration += 1;
  resultCard.hidden = true;
  setChildren(resultCard);
  clearError();
}

function createProbabilityBar(names, probability) {
  const caption = names.join(" + ");
  return createElement("div", {},
    createElement("p.flex-row", {}, createElement("span.grow", {}, caption), formatPercent(probability)),
    createElement("progress", { value: probability, ariaLabel: caption }));
}

function renderResult(result, explanationElement) {
  const names = splitLabel(result.prediction);
  if (result.out_of_scope) {
    // The probabilities are conditional on the text being in scope, so they are not shown.
    setChildren(resultCard,
      createElement("p.text-large", {}, getMessage("outOfScope")),
      createElement("p.muted", {}, getMessage("nearestClass", names.join(" + "))));
  } else {
    const labelSelector = names.length > 1 ? "li.text-large.tag" : "li.text-large";
    const lowerRanks = ["second", "third"].filter((rank) => result[rank]);
    setChildren(resultCard,
      createElement("div.flex-row", {},
        createElement("ul.flex-row", { id: "labels" }, names.map((name) => createElement(labelSelector, {}, name))),
        result.unsure && createElement("span.tag.prediction", {}, getMessage("lowConfidence"))),
      createProbabilityBar(names, result.confidence),
      lowerRanks.map((rank) => createProbabilityBar([result[rank]], result[`${rank}_confidence`])),
      explanationElement);
  }
  resultCard.hidden = false;
}

async function classifyText() {
  clearResult();
  const text = textInput.value;
  if (!text.trim()) return showError(getMessage("textRequired"));
  const startGeneration = resultGeneration;
  const explanationElement = createElement("div.flex-row", { id: "explanation" });
  try {
    const { predictions: [result] } = await fetchJson("/predict", { texts: [text] });
    if (resultGeneration !== startGeneration) return;
    if (!result.prediction) return showError(getMessage("textRequired"));
    renderResult(result, explanationElement);
    if (result.out_of_scope) return;
    const { words } = await fetchJson("/explain", { text });
    if (!words.length) return;
    setChildren(explanationElement, createElement("span.muted", {}, getMessage("explanation")), createTagList(words));
  } catch (error) {
    if (resultGeneration === startGeneration) showError(error.message);
  }
}

function handleKeyDown(event) {
  if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
  event.preventDefault();
  if (!event.repeat) classifyText();
}

document.title = getMessage("predictionPageTitle");
setChildren(document.body, createElement("main.stack", {},
  createHeader(createElement("h1", {}, document.title)),
  createForm("form.card.stack", classifyText,
    textInput, createElement("div", {}, createElement("button.primary", {}, getMessage("classify")))),
  errorBox,
  resultCard,
  classDetails,
  createElement("a.muted", { href: "/docs" }, getMessage("apiReference"))));

try {
  classNames = (await fetchJson("/health")).classes;
  setChildren(classDetails,
    createElement("summary", {}, getMessage("classCount", classNames.length)), createTagList(classNames));
} catch (error) {
  showError(error.message);
}
