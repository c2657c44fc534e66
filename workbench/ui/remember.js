// Keeps the sign-in proof in local storage which, unlike a cookie, no other port of the host can read.
const NAME = "rollscope-pass";

export default function ({ data, setTriggerValue }) {
  if (data.pass) {
    localStorage.setItem(NAME, data.pass);
  } else if (localStorage.getItem(NAME) && !window.offeredPass) {
    window.offeredPass = true;
    setTriggerValue("recalled", localStorage.getItem(NAME));
  }
}
