// The theme reads quotes, colons and dashes in a query as operators, so a pasted error would need
// every quoted name to be on the page. Its search worker gets the words alone.
const QUERY = 2;
const send = Worker.prototype.postMessage;
Worker.prototype.postMessage = function (message, ...rest) {
  if (message?.type === QUERY && typeof message.data === "string") {
    message = { ...message, data: message.data.replace(/[^\p{L}\p{N}]+/gu, " ").trim() };
  }
  return send.call(this, message, ...rest);
};
