// The theme reads quotes, colons and dashes in a query as operators, so a pasted error would need
// every quoted name to be on the page. Its search worker gets the words alone.
const QUERY = 2;
const send = Worker.prototype.postMessage;

function wordsOf(query) {
  const words = query.match(/[\p{L}\p{N}]+/gu) ?? [];
  // Each word also matches as a prefix, so the "s" of "key(s)" would match nearly every page.
  return (words.length > 3 ? words.filter((word) => word.length > 2) : words).join(" ");
}

Worker.prototype.postMessage = function (message, ...rest) {
  const isQuery = message?.type === QUERY && typeof message.data === "string";
  return send.call(this, isQuery ? { ...message, data: wordsOf(message.data) } : message, ...rest);
};

// The theme searches when a key is released, so it would miss a paste by mouse or touch.
document.querySelector(".md-search__input").addEventListener("input", (event) => {
  event.target.dispatchEvent(new KeyboardEvent("keyup"));
});
