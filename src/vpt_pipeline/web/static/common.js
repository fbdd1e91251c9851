// DOM, localization and HTTP helpers of both pages.
// User text enters the DOM only as a text node, so it is never parsed as markup.
import { MESSAGES } from "./messages.js";

const IME_KEY_CODE = 229;

const isChinese = (localStorage.language ?? navigator.language).startsWith("zh");
document.documentElement.lang = isChinese ? "zh-CN" : "en";
if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;

/** Return the message `messageId` in the page's language, with {0}, {1}, ... replaced by `values`. */
export function getMessage(messageId, ...values) {
  const [english, chinese] = MESSAGES[messageId];
  return (isChinese ? chinese : english).replace(/\{(\d)\}/g, (_, index) => values[index].toLocaleString());
}

export const formatPercent = (fraction) => `${Math.round(100 * fraction)}%`;
export const formatList = (items) => items.join(isChinese ? "、" : ", ");

/** Create an element, as in createElement("button.primary", { onclick }, "Save"). Falsy children are omitted. */
export function createElement(selector, properties = {}, ...children) {
  const [tagName, ...cssClasses] = selector.split(".");
  const element = Object.assign(document.createElement(tagName), properties);
  element.classList.add(...cssClasses);
  return setChildren(element, ...children);
}

/** Replace the children of `element` and return it. Arrays are flattened, and falsy children are omitted. */
export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat().filter(Boolean));
  return element;
}

/** Create an input whose accessible name is its placeholder. */
export const createField = (selector, placeholder, properties = {}) =>
  createElement(selector, { placeholder, ariaLabel: placeholder, ...properties });

/** Create a form that skips the browser's validation, whose messages are not in the page's language. */
export function createForm(selector, handleSubmit, ...children) {
  const onsubmit = (event) => {
    event.preventDefault();
    handleSubmit();
  };
  return createElement(selector, { noValidate: true, onsubmit }, ...children);
}

/** Return whether a key event belongs to an input method. Safari marks the last one only by its key code. */
export const isComposing = (event) => event.isComposing || event.keyCode === IME_KEY_CODE;

function toggleLanguage() {
  localStorage.language = isChinese ? "en" : "zh";
  location.reload();
}

function toggleTheme() {
  const systemTheme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  localStorage.theme = (localStorage.theme ?? systemTheme) === "dark" ? "light" : "dark";
  document.documentElement.dataset.theme = localStorage.theme;
}

export function createHeader(titleElement) {
  const themeCaption = getMessage("toggleTheme");
  return createElement("header.flex-row", {},
    titleElement,
    createElement("button", { onclick: toggleLanguage }, isChinese ? "English" : "中文"),
    createElement("button", { onclick: toggleTheme, title: themeCaption, ariaLabel: themeCaption }, "◐"));
}

export const errorBox = createElement("p.alert", { role: "alert", hidden: true });

export function showError(message) {
  errorBox.hidden = !message;
  errorBox.textContent = message;
}

export const clearError = () => showError("");

class RequestError extends Error {
  /** `status` is the HTTP status, or 0 if there was no response. */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** Localize a server error. If it has no Chinese text, its `detail` is inserted into the message `fallbackId`. */
export function formatError({ detail, chinese }, fallbackId) {
  if (chinese) return isChinese ? chinese : detail;
  return getMessage(fallbackId, detail);
}

/**
 * Send a GET, or a POST if there is a `body`, and return the response. Throw a localized RequestError on failure.
 * `statusMessages` maps HTTP statuses to message IDs.
 */
export async function sendRequest(url, { body, headers, statusMessages }) {
  const options = body ? { method: "POST", body: JSON.stringify(body) } : { cache: "no-store" };
  const response = await fetch(url, { ...options, headers }).catch(() => {
    throw new RequestError(getMessage("serverUnreachable"), 0);
  });
  if (response.ok) return response;
  const { status } = response;
  const error = await response.json().catch(() => ({}));
  const messageId = statusMessages[status];
  throw new RequestError(messageId ? formatError(error, messageId) : getMessage("requestFailed", status), status);
}
