// Pointing at a step, in the plot or in the list, marks it in both. In the plot it also brings its text into view.
function follow(event) {
  const step = event.target.closest("[data-step]");
  if (!step) return;
  const trace = step.closest(".trace");
  const text = trace.querySelector(`li[data-step="${step.dataset.step}"]`);
  const band = trace.querySelector(`g[data-step="${step.dataset.step}"]`);
  document.querySelectorAll(".current").forEach((element) => element.classList.remove("current"));
  text.classList.add("current");
  band?.classList.add("current");
  if (step === band) {
    const list = text.parentElement;
    list.scrollTop = text.offsetTop - Math.max(0, (list.clientHeight - text.offsetHeight) / 2);
  }
}

document.addEventListener("pointerover", follow);
