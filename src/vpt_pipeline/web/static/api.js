// Requests to the labelling server, authenticated by the token in the URL that `vpt label` printed.
import { sendRequest } from "./common.js";

const STATUS_MESSAGES = {
  401: "unauthorized",
  404: "exportNotFound",
  409: "requestRejected",
  413: "invalidInput",
  422: "invalidInput",
};
// localStorage is scoped to the port. A cookie is not, and would be sent to every other loopback server.
const token = new URLSearchParams(location.search).get("token") ?? localStorage.token;

const removeTokenFromUrl = () => history.replaceState(null, "", location.pathname + location.hash);

/** Return the response from /api/`path`. With a `body` the request is a POST. */
export async function fetchResponse(path, query = {}, body = undefined) {
  const url = `/api/${path}?${new URLSearchParams(query)}`;
  const headers = { Authorization: `Bearer ${encodeURIComponent(token)}` };
  try {
    const response = await sendRequest(url, { body, headers, statusMessages: STATUS_MESSAGES });
    if (location.search) {
      localStorage.token = token; // only after it is accepted, so that an outdated URL cannot replace a valid token
      removeTokenFromUrl();
    }
    return response;
  } catch (error) {
    if (error.status === 401 && localStorage.token && localStorage.token !== token) {
      removeTokenFromUrl();
      location.reload(); // another browser tab has opened a restarted server, which may have a different table
    }
    throw error;
  }
}

export async function fetchJson(path, query, body) {
  const response = await fetchResponse(path, query, body);
  return response.json();
}
