// The strip of keyframes.

const list = document.getElementById("keyframes");
const thumbnails = new Map(); // Promises of image URLs, by the keyframe's JSON.
let shownKeyframes;

const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);

// `actions` has render(pose), which gives a promise of an image URL, select(pose) and remove(index).
export function showKeyframes(keyframes, actions) {
  if (shownKeyframes === (shownKeyframes = JSON.stringify(keyframes))) return;
  document.getElementById("strip").hidden = !keyframes.length;
  list.replaceChildren(...keyframes.map((pose, index) => createItem(pose, index, actions)));
}

function createItem(pose, index, { render, select, remove }) {
  const [key, image, item] = [JSON.stringify(pose), createElement("img", { alt: `Keyframe ${index + 1}` }), createElement("li")];
  if (!thumbnails.has(key)) thumbnails.set(key, render(pose));
  thumbnails.get(key).then((url) => (image.src = url), () => thumbnails.delete(key));
  const button = createElement("button", { className: "thumbnail", onclick: () => select(pose) });
  button.append(image);
  item.append(
    button,
    createElement("button", { className: "remove", textContent: "×", ariaLabel: `Remove keyframe ${index + 1}`, onclick: () => remove(index) }),
  );
  return item;
}
